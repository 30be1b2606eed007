"""Follows the rows of a batch through a traced program."""

from jaxsync._rows.flow import ENTERS, LEAVES, RowFlow
from jaxsync._rows.kinds import Gathered, Kind, Layout, Mixed, Rows, Total, layout_of, row_axes
from jaxsync._rows.totals import Coverage, with_corrected_totals
