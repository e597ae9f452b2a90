"""Find the storages whose memory is lent out, to a NumPy array or through DLPack, and can be written unnoticed.

A borrower keeps a tensor alive from C. A state dict or an engine's view keeps one too, but writes through torch. Only
the garbage collector's records tell the two apart, and a search of them takes tens of milliseconds.
"""

import gc
from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from stepfold.base.torch_private import has_storage, storage_id, storage_id_of, storage_owners, tensor_owners, view_base


def strangers(storage: UntypedStorage, tensors: Collection[Tensor]) -> int:
    """Count the references to a storage beyond these tensors on it. With none, it cannot be lent."""
    return storage_owners(storage) - len(tensors) + sum(tensor_owners(t) for t in tensors if not t.requires_grad)


def find_lent(storages: Sequence[UntypedStorage], watched: Sequence[Tensor]) -> set[int]:
    """Return the ids of the storages that are lent. `watched` are tensors that the caller holds."""
    wanted, known = set(map(storage_id, storages)), set(map(id, watched))
    fixed = {storage_id(storage) for storage in storages if not storage.resizable()}
    seen = [t for t in gc.get_referrers(Tensor, Parameter) if type(t) in (Tensor, Parameter) and has_storage(t)]
    found = {id(t): t for t in (*seen, *watched) if storage_id_of(t) in wanted}
    bases = [base for base in map(view_base, found.values()) if base is not None and storage_id_of(base) in wanted]
    found |= {id(base): base for base in bases}
    views = Counter(map(id, bases))
    # DLPack holds a tensor as a view holds its base, and refuses one that needs gradients.
    lent = {storage_id_of(t) for key, t in found.items() if not t.requires_grad and tensor_owners(t) > views[key]}

    # NumPy fixes the storage's size, and holds a detached tensor that no Python container refers to.
    plain = {key for key, t in found.items() if type(t) is Tensor and view_base(t) is None}
    loose = {key for key in plain - known - views.keys() if storage_id_of(found[key]) in fixed}
    for count in (1, len(loose)):  # The first one's container often holds the rest, and a search for many is slow.
        if loose:
            loose -= _neighbours([found[key] for key in sorted(loose)[:count]], own={id(seen), id(found)})
    innocent = Counter(storage_id_of(t) for key, t in found.items() if key not in loose)
    return lent | {storage_id(s) for s in storages if not s.resizable() and storage_owners(s) > innocent[storage_id(s)]}


def _neighbours(batch: list[Tensor], own: set[int]) -> set[int]:
    """Return the ids of all that is in a container with one of these tensors, leaving out the search's own."""
    holders = [item for item in gc.get_referrers(*batch, batch) if item is not batch and id(item) not in own]
    contents = [set(map(id, gc.get_referents(holder))) for holder in holders]
    # Python packs the arguments into containers too. The last argument shows which those are.
    return set().union(*(held for held in contents if id(batch) not in held))
