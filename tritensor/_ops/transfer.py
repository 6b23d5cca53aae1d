"""Writing across devices. torch carries dense bytes, and our own paths lay them out at either end."""

from tritensor._arrays.exports import to_torch
from tritensor._arrays.operand import Operand
from tritensor._layout.formats import PRESERVE
from tritensor._ops.writing import check_write, dense_form, note_write, packed_copy, run_copy, scratch, write


def assign(source: Operand, target: Operand) -> None:
    """As `write`, from any device."""
    if source.device == target.device:
        return write(source, target)
    check_write(source, target)
    if not target.form.count:
        return None
    form = dense_form(source.form, source.form.element, PRESERVE)
    # torch has no read-only tensors to send from.
    if source.form.strides != form.strides or not source.writable:
        source = packed_copy(source, form.element)
    direct = (target.form.shape, target.form.strides, target.form.element) == (form.shape, form.strides, form.element)
    arrival = target if direct else scratch(form, target.device)
    to_torch(arrival.span()).copy_(to_torch(source.span()))
    if not direct:
        run_copy(arrival.expanded(target.form.shape), target)
    return note_write(target)
