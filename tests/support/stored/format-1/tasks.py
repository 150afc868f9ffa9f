from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes


@task
def chosen(instance_ids=None, allow_internet=False):
    """Release 0.1.0 gave both of these parameters a meaning of its own, in any task."""
    return Task([Sample(f"Say {id}.", id=id, target=id) for id in instance_ids or "abc"], scorer=includes())
