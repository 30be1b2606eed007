"""A convolution that is fast on CPU. Its three passes are JAX primitives, and each takes the form
that suits its shapes when it is lowered.
"""

from jaxsync._conv.convolution import conv_general_dilated
