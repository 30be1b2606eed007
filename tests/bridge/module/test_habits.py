"""On a converted model, each PyTorch habit does what it does in PyTorch, or raises."""

import contextlib
import copy
import pickle
import types

import jax
import numpy as np
import optax
import peft
import pytest
import timm
import torch
import transformers
from bridge.bridge_support import assert_close, assert_same_state, randn
from flax import nnx
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

import jaxsync
import torch_bridge
from torch_bridge import CaptureError, convert, function, state_dict

X = randn(4, 3, dtype=torch.float32)
#: Read now, since transformers adds a method of its own when it first builds a model.
PUBLIC = {name for name in dir(nn.Module()) if not name.startswith("_")}
IDS = torch.tensor([[1, 5, 2], [0, 3, 3]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, 3)
        self.head.weight = self.body[0].weight
        self.config, self.layers = types.SimpleNamespace(gain=1.0), [self.body, self.head]

    @property
    def gain(self):
        return self.config.gain

    @gain.setter
    def gain(self, value):
        self.config.gain = 2 * value

    @property
    def options(self):
        return self.config

    @contextlib.contextmanager
    def amplified(self):
        self.config.gain *= 5
        with self.head.register_forward_hook(lambda _, args, y: y + 1):
            yield self.head
        self.config.gain /= 5

    def fuse(self):
        self.table = self.head.bias.detach() * 2

    def sample(self, count):
        return self.head(torch.randn(count, 3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.gain + getattr(self, "table", 0) + getattr(self, "extra", 0)


def seeded(make):
    torch.manual_seed(1)
    return make()


def freeze_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
            for weight in layer.parameters():
                weight.requires_grad = False


def initialize(layer):
    if type(layer) is nn.Linear:
        nn.init.xavier_normal_(layer.weight)
        layer.bias.data.fill_(0.5)


def hook_for_a_while(model):
    first = model.head.register_forward_hook(lambda _, args, y: y * 2)
    model.head.register_forward_hook(lambda _, args, y: y + 1)
    model(X)
    first.remove()


def global_hook_for_a_while(model):
    model(X)
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y * 2):
        model(X)


def unpruned(model):
    model.body.apply(
        lambda m: isinstance(m, nn.BatchNorm1d) and prune.l1_unstructured(m, "bias", 1)
    )


def raising(state):
    state["head.bias"] += 1


def doubled(state_dict):
    return {key: x * 2 for key, x in state_dict.items()}


def names(pairs):
    return [name for name, _ in pairs]


#: What to do with each of `nn.Module`'s public names. A result other than a model is compared too.
INTERFACE = {
    "add_module": lambda m: [m.body.add_module(k, nn.Softplus(len(k))) for k in ("zz", "a")],
    "apply": lambda m: seeded(lambda: m.apply(initialize)),
    "bfloat16": lambda m: m.bfloat16().float(),
    "buffers": lambda m: [x.shape for x in m.buffers()],
    "children": lambda m: [x.__class__ for x in m.children()],
    "eval": lambda m: m.eval(),
    "extra_repr": lambda m: m.head.extra_repr(),
    "float": lambda m: m.half().float(),
    "forward": lambda m: m.forward(X).shape,
    "get_buffer": lambda m: m.get_buffer("body.1.running_var").shape,
    "get_parameter": lambda m: m.get_parameter("head.bias").requires_grad_(False).shape,
    "get_submodule": lambda m: m.get_submodule("body.1").eval(),
    "half": lambda m: str(m.half().head.bias.dtype)[-7:] + str(m.float().training),
    "load_state_dict": lambda m: m.load_state_dict(doubled(Net().state_dict())),
    "modules": freeze_norms,
    "named_buffers": lambda m: names(m.named_buffers()),
    "named_children": lambda m: names(m.named_children()),
    "named_modules": lambda m: names(m.named_modules(remove_duplicate=False)),
    "named_parameters": lambda m: names(m.named_parameters("net", remove_duplicate=False)),
    "parameters": lambda m: next(m.parameters()).requires_grad_(False).numel(),
    "register_buffer": lambda m: m.register_buffer("extra", torch.ones(3), persistent=False),
    "register_forward_hook": hook_for_a_while,
    "register_forward_pre_hook": lambda m: m.body.register_forward_pre_hook(lambda _, x: -x[0]),
    "register_load_state_dict_post_hook": lambda m: (
        m.register_load_state_dict_post_hook(lambda net, _: net.fuse()),
        m.load_state_dict({}, strict=False),
    ),
    "register_load_state_dict_pre_hook": lambda m: (
        m.register_load_state_dict_pre_hook(lambda _, state, *rest: raising(state)),
        m.load_state_dict(Net().state_dict()),
    ),
    "register_module": lambda m: m.body.register_module("act", nn.Tanh()),
    "register_parameter": lambda m: m.register_parameter("extra", nn.Parameter(X[0], False)),
    "register_state_dict_post_hook": lambda m: m.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(more=torch.ones(1))
    ),
    "register_state_dict_pre_hook": lambda m: m.register_state_dict_pre_hook(
        lambda net, *rest: net.register_buffer("saved", torch.ones(1))
    ),
    "requires_grad_": lambda m: m.head.requires_grad_(False),
    "set_submodule": lambda m: m.set_submodule("body.1", nn.LayerNorm(3)),
    "train": lambda m: m.train(False).body.train(),
    "training": lambda m: setattr(m.body[1], "training", False),
    **{name: lambda m, name=name: getattr(m, name) for name in ("call_super_init", "dump_patches")},
}
HABITS = {
    "assign requires_grad": lambda m: setattr(m.head.weight, "requires_grad", False),
    "property": lambda m: setattr(m, "gain", 3.0),
    "config from a property": lambda m: setattr(m.options, "gain", 3.0),
    "method that stores a tensor": lambda m: m.fuse(),
    "reset_parameters": lambda m: seeded(lambda: m.head.reset_parameters()),
    "append": lambda m: m.body.append(nn.Tanh()).insert(0, nn.Softsign()),
    "a container's own buffer": lambda m: (
        m.body.register_buffer("count", torch.ones(1)) or [len(m.body), m.body[0].in_features]
    ),
    "delete": lambda m: m.body.__delitem__(0),
    "wrap a layer": lambda m: m.body.__setitem__(1, nn.Sequential(nn.Tanh(), m.body[1])),
    "assign a parameter": lambda m: setattr(m.head, "bias", nn.Parameter(X[0], False)),
    "read _modules": lambda m: [list(m._modules), list(m.head._parameters)],
    "prune": unpruned,
    "freeze": lambda m: timm.utils.freeze(m, "body"),
    "parametrize": lambda m: m.head.apply(
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh())
    ),
    "pin the mode": lambda m: (setattr(m.body.eval(), "train", lambda _: None), m.train()),
    "replace a layer that a list keeps": lambda m: setattr(m, "head", nn.Identity()),
    "assign a list of layers": lambda m: setattr(m, "layers", [*m.layers[1:], nn.Tanh()]),
    "wrap forward": lambda m: setattr(m.head, "forward", lambda x, old=m.head.forward: old(x) * 2),
    "put forward back": lambda m: [setattr(m.head, "forward", f) for f in (abs, m.head.forward)],
    "bind forward": lambda m: setattr(
        m.head, "forward", types.MethodType(lambda self, x: x * self.bias, m.head)
    ),
    "global hook": global_hook_for_a_while,
    "update_bn": lambda m: swa_utils.update_bn([X, X * 2 + 1], m.eval()),
}
EVERY_HABIT = INTERFACE | HABITS


def assert_alike(model, net):
    assert_close(model(X), net(X), tolerance=1e-5)
    assert_same_state(model, net, 1e-5)
    for listed in (lambda m: m.named_parameters(), lambda m: m.named_modules()):
        flags = (
            [
                (k, getattr(x, "requires_grad", None), getattr(x, "training", None))
                for k, x in listed(m)
            ]
            for m in (model, net)
        )
        assert next(flags) == next(flags)


@pytest.mark.parametrize("name", EVERY_HABIT)
def test_it_does_what_it_does_in_pytorch(name):
    model, net = convert(Net()), Net()
    results = [EVERY_HABIT[name](each) for each in (model, net)]
    if isinstance(results[1], str | int | torch.Size | list):
        assert results[0] == results[1]
    assert_alike(model, net)


def test_the_rest_of_the_interface_raises():
    model = convert(Net())
    for name in PUBLIC - {*INTERFACE, "T_destination", "get_extra_state", "set_extra_state"}:
        with pytest.raises(AttributeError, match=f"has no `{name}`. Use "):
            getattr(model, name)
    with pytest.raises(RuntimeError, match="should never be called"):
        model.get_extra_state()


@pytest.mark.parametrize(
    "habit",
    [
        lambda m: m.head.bias.data.zero_(),
        lambda m: setattr(m.head.bias, "data", torch.zeros(3)),
        lambda m: setattr(m.head.bias, "grad", None),
        lambda m: m.head.bias.register_hook(print),
        lambda m: m.body[1].running_mean.zero_(),
        lambda m: nn.init.zeros_(m.head.bias),
        lambda m: nn.init.kaiming_normal_(m.head.weight),
        lambda m: m.body._modules.update({"1": nn.ReLU()}),
        lambda m: m.head._forward_hooks.clear(),
        lambda m: m.layers.pop(),
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1.0),
        lambda m: nn.utils.spectral_norm(m.head),
        lambda m: prune.l1_unstructured(m.head, "bias", 1),
        lambda m: parametrize.register_parametrization(m.head, "bias", nn.Tanh()),
        lambda m: torch.optim.SGD(m.parameters()),
        lambda m: nn.SyncBatchNorm.convert_sync_batchnorm(m),
        lambda m: swa_utils.AveragedModel(m.head).update_parameters(m.head),
        lambda m: timm.utils.ModelEmaV2(m).update(m),
        lambda m: timm.utils.ModelEmaV3(m).update(m),
        lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=["head"])),
        lambda m: nn.Sequential(m).state_dict(),
        lambda m: convert(nn.Sequential(m)),
        torch_bridge.nn.DataParallel,
    ],
)
def test_what_would_have_no_effect_raises(habit):
    with pytest.raises((AttributeError, TypeError, ValueError)):
        habit(convert(Net()))


def test_habits_on_the_model_of_an_optax_trainer():
    def loss_fn(model, x):
        return ((model(x) - 1) ** 2).mean()

    net = Net()
    trainer = jaxsync.Trainer(net, optax.sgd(0.1), loss_fn, devices=[0, 1])
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for habit in (
        HABITS["update_bn"],
        lambda m: m.train(),
        freeze_norms,
        HABITS["assign requires_grad"],
    ):
        habit(trainer.model), habit(net)
        trainer.model.head.train(), optimizer.zero_grad()
        trainer.step(X), loss_fn(net, X).backward(), optimizer.step()
        assert_same_state(trainer.model, net, 1e-5)


def test_the_advice_of_flax_freezes_too():
    model = convert(Net())
    model.head.bias.set_metadata(requires_grad=False)
    assert "bias" not in nnx.state(model, nnx.Param).get("head", {})


def test_freezing_inside_jit_lasts():
    model = convert(Net())
    nnx.jit(lambda model: model.requires_grad_(False) and None)(model)
    assert not model.head.bias.requires_grad and model.head.weight is model.body[0].weight


@pytest.mark.parametrize("transform", [nnx.jit, nnx.grad, lambda f: nnx.jit(nnx.grad(f))])
def test_freezing_one_layer_inside_a_transformation_unties_nothing(transform):
    model = convert(Net())
    model.head.bias = model.body[1].bias
    for is_trained in (False, True):
        transform(lambda layer, on=is_trained: layer.requires_grad_(on) and 0.0)(model.head)
        assert model.head.weight is model.body[0].weight and model.head.bias is model.body[1].bias
        assert model.head.weight.requires_grad == model.head.bias.requires_grad == is_trained


def test_a_layer_that_a_loss_freezes_for_one_call_gets_no_gradient_from_it():
    def loss_fn(model):
        loss = model.head(X).sum() + model.head.requires_grad_(False)(X).sum()
        model.head.requires_grad_(True)
        return loss

    assert nnx.grad(loss_fn)(convert(Net()))["head"]["bias"][0] == len(X)


def test_an_edit_of_a_layer_after_it_was_assigned_is_refused():
    model, layer = convert(Net()), nn.Linear(3, 3)
    model.body.append(nn.Sequential(layer, model.head))
    layer.bias.data.zero_()
    with pytest.raises(ValueError, match="assigned to `body`"):
        model(X)
    model.body[2] = layer
    assert model(X).shape == X.shape and not model.body[2].bias[...].any()


def test_a_parameter_that_is_assigned_twice_is_refused_and_its_copy_can_be_shared():
    model, weight = convert(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))), nn.Parameter(X[:3])
    model[0].weight, before = weight, model[1].weight
    with pytest.raises(ValueError, match="would not be tied"):
        model[1].weight = weight
    assert model[1].weight is before
    model[1].weight = model[0].weight
    assert len(list(model.parameters())) == 3


def is_linear(layer):
    return type(layer) is nn.Linear


@pytest.mark.parametrize(
    "habit",
    [
        lambda m: type(m.head) == nn.Linear,  # noqa: E721
        lambda m: type(m.head) != nn.Linear,  # noqa: E721
        lambda m: type(m.body) in (nn.ModuleList, nn.Sequential),
        lambda m: [x for x in m.modules() if type(x) is nn.Linear],
        lambda m: [k for k, x in m.named_children() if type(x).__name__ == "Linear"],
        lambda m: [i for i, x in enumerate(m.body) if type(x) in {nn.Linear}],
        lambda m: [x for x in m.modules() if is_linear(x)],
        lambda m: exec("for x in list(m.modules()):\n  if type(x) is int: pass", {"m": m}),
    ],
)
def test_the_exact_type_of_a_layer_is_refused(habit):
    with pytest.raises(TypeError, match=r"isinstance\(layer"):
        habit(convert(Net()))


def test_other_uses_of_type_in_a_loop_are_not():
    model = convert(Net())
    assert [type(k) for k, x in model.named_children() if type(x.training)] == [str, str]
    assert all(
        isinstance(a, type(b)) for a, b in zip(model.modules(), Net().modules(), strict=True)
    )
    assert len([copy.deepcopy(x) for x in model.children()]) == 2


def test_no_grad_inside_a_loss_written_in_jax_is_refused():
    def loss_fn(model, x, stop=lambda y: y):
        with torch.no_grad():
            target = stop(model(x * 2))
        return ((model(x) - target) ** 2).mean()

    model, net = convert(Net()), Net()
    with pytest.raises(TypeError, match="which JAX ignores"):
        jaxsync.Trainer(net, optax.sgd(0.1), loss_fn, devices=[0, 1]).step(X)
    with pytest.raises(TypeError, match="which JAX ignores"):
        nnx.grad(loss_fn)(model, X)
    loss_fn(net, X).backward()
    found = nnx.grad(loss_fn)(model, X, jax.lax.stop_gradient)
    assert_close(found["head"]["bias"][...], net.head.bias.grad, tolerance=1e-5)
    with torch.no_grad():  # around the whole program, it means nothing
        assert nnx.grad(lambda model: model(X).sum())(model)["head"]["bias"][0] == len(X)


@pytest.mark.parametrize("jit", [nnx.jit, jax.jit])
def test_an_edit_in_place_reaches_a_jitted_function(jit):
    model, traces = convert(Net().eval()), []
    run, expected = jit(lambda model: traces.append(1) or model(X)), Net().eval()(X)
    for config in (model.config, types.SimpleNamespace()):
        for gain in (1.0, 2.0, 2.0):
            config.gain = gain
            if model.config is not config:
                model.config = config
            assert_close(run(model), gain * expected, tolerance=1e-5)
    assert len(traces) == 4


def test_a_hook_that_keeps_activations_cannot_pass_for_working():
    model, kept = convert(Net()), []
    model.head.register_forward_hook(lambda layer, args, y: kept.append(y))
    with pytest.raises(CaptureError):
        model(X)
        kept[0].sum()


def test_a_context_manager_sees_what_happens_in_its_block():
    model, net = convert(Net().eval()), Net().eval()
    for each in (model, net):
        with pytest.raises(ZeroDivisionError), each.head.register_forward_hook(lambda *_: 1 / 0):
            each(X)
    with model.amplified() as head, net.amplified():
        assert head is model.head
        for each in (model, net):
            each.config.gain += 1
            each.head.load_state_dict(doubled(Net().head.state_dict()))
        assert_alike(model, net)
    assert_alike(model, net)


def test_a_config_and_a_copy_outlast_a_change_of_structure():
    model = convert(Net())
    config, before = model.config, copy.deepcopy(model)
    model.extra = nn.Parameter(torch.ones(3))
    model.body[1] = nn.Identity()
    config.gain = 0.0
    for same in (model, pickle.loads(pickle.dumps(model))):
        assert_close(same(X), torch.ones(4, 3))
    assert_alike(before, Net())


def test_a_method_that_samples_draws_from_the_models_stream():
    draws = [convert(Net(), seed=seed).sample(2) for seed in (0, 0, 1)]
    assert np.array_equal(draws[0], draws[1]) and not np.array_equal(draws[0], draws[2])


def test_forward_replaced_twice_on_the_instance():
    def wrapped(forward):
        return lambda x: forward(x) * 2

    def build():
        net = Net()
        net.head.forward = wrapped(wrapped(net.head.forward))
        return net

    assert_alike(convert(build()), build())


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config).eval()


def lora():
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, lora_alpha=64, **options)).eval()


def assert_same_logits(model, net):
    assert_close(model(IDS).logits, net(IDS).logits, tolerance=1e-5)
    assert_same_state(model, net, 1e-6)
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in net.parameters()
    ]


def test_peft(tmp_path):
    model, net = convert(lora()), lora()
    assert model.config is model.base_model.model.config and model.config.n_embd == 4
    assert model.get_nb_trainable_parameters() == net.get_nb_trainable_parameters()
    with model.disable_adapter():
        assert_close(model(IDS).logits, gpt2()(IDS).logits, tolerance=1e-5)
    assert_same_logits(model, net)
    for each in (model, net):
        seeded(lambda each=each: each.add_adapter("other", each.peft_config["default"]))
        each.set_adapter("other")
    assert_same_logits(model, net)
    model.save_pretrained(tmp_path)
    saved = peft.PeftModel.from_pretrained(gpt2(), tmp_path / "other")
    assert_same_logits(model.merge_and_unload(), net.merge_and_unload())
    assert_close(saved(IDS).logits.detach(), net(IDS).logits, tolerance=1e-5)


def test_a_loss_may_switch_the_adapter_off(compilations):
    def loss_fn(model, ids):
        with model.disable_adapter():
            reference = model(ids).logits
        return ((model(ids).logits - reference) ** 2).mean()

    expected = loss_fn(lora(), IDS)
    assert expected > 1e-6
    for loss in (loss_fn, function(loss_fn)):
        trainer = jaxsync.Trainer(lora().train(False), optax.sgd(0.0), loss, devices=[0, 1])
        trainer.model.base_model.training = True
        for _ in range(3):
            np.testing.assert_allclose(trainer.step(IDS).loss, expected.item(), rtol=1e-3)
    assert len(compilations) == 2


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
def test_transformers():
    model, net = convert(gpt2()), gpt2()
    for each in (model, net):
        seeded(lambda each=each: each.resize_token_embeddings(12, mean_resizing=False))
        each.gradient_checkpointing_enable()
        each.disable_input_require_grads()
        each.set_attn_implementation("eager")
        each.transformer.h = each.transformer.h[-1:]
    assert model.device == net.device
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert not model.transformer.wte._forward_hooks and model.is_gradient_checkpointing
    assert (model.config.vocab_size, model.num_parameters()) == (12, net.num_parameters())
    assert_same_logits(model, net)


def test_generate_names_a_way_that_works():
    model, net, options = convert(gpt2()), gpt2(), {"max_new_tokens": 2, "pad_token_id": 8}
    model.transformer.ln_f.weight[...] *= -1
    with pytest.raises(CaptureError, match=r"state_dict\(model\)\)`, then `net.generate\("):
        model.generate(IDS, **options)
    net.load_state_dict(state_dict(model))
    assert (
        net.generate(IDS, **options)[:, 3].tolist() == model(IDS).logits[:, -1].argmax(1).tolist()
    )


def test_timm():
    def build():
        torch.manual_seed(0)
        sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 4, "depth": 2, "num_heads": 1}
        return timm.models.VisionTransformer(**sizes, num_classes=3).eval()

    model, net, images = convert(build()), build(), randn(2, 3, 6, 6, dtype=torch.float32)
    for each in (model, net):
        seeded(lambda each=each: each.reset_classifier(5))
        each.set_input_size(6)
        each.prune_intermediate_layers(indices=[0], prune_head=False)
        each.set_grad_checkpointing()
    assert model.no_weight_decay() == net.no_weight_decay() and len(model.blocks) == 1
    assert_close(model(images), net(images), tolerance=1e-5)
    assert_same_state(model, net, 0)


def test_export_for_any_batch_size_names_a_way_that_works():
    model, like = (
        convert(Net().eval()),
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "f4"),
    )
    with pytest.raises(CaptureError, match=r"jax\.vmap\(lambda row"):
        jax.export.export(jax.jit(lambda x: model(x)))(like)
    exported = jax.export.export(jax.jit(jax.vmap(lambda row: model(row[None])[0])))(like)
    assert_close(exported.call(X.numpy()), Net().eval()(X), tolerance=1e-5)


def test_mixtral_with_its_default_experts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    config = transformers.MixtralConfig(**sizes, **heads, initializer_range=0.5)
    net = transformers.MixtralForCausalLM(config)

    def loss_fn(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    trainer = jaxsync.Trainer(net, optax.sgd(0.1), function(loss_fn), devices=[0, 1])
    (loss := loss_fn(net, IDS)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(trainer.step(IDS).loss, loss, tolerance=1e-5)
    assert_same_state(trainer.model, net, 1e-5)
