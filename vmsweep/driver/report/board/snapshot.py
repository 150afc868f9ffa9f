"""Make a snapshot of sweeps' boards, from which a later sweep's board can start."""

from collections.abc import Sequence

from vmsweep.common.errors import InputError, unknown
from vmsweep.driver.report.board import exposure
from vmsweep.driver.report.read_logs import LoggedCell
from vmsweep.records.board import DonorPost


def make_snapshot(cells: Sequence[LoggedCell], cohorts: Sequence[str]) -> tuple[list[DonorPost], str]:
    """Return the posts of these cohorts, or of every cohort if none is named, and a line that sums them up."""
    board = exposure.read(cells)
    if not board.donors:
        raise InputError("No episode there had a message board. Run a sweep with -T board=live.")
    if absent := set(cohorts) - board.donors.keys():
        raise unknown("cohort", min(absent), board.donors)
    chosen = [name for name in board.donors if not cohorts or name in cohorts]
    # Several cohorts may have started from the same snapshot, whose posts are included once.
    inherited = dict.fromkeys(tuple(board.donors[name]) for name in chosen)
    written = [post for post in board.posts if post.source != "donor" and (not cohorts or post.cohort in cohorts)]
    kept = [post for post in written if post.outcome not in (None, "missing")]
    posts = [post for donor in inherited for post in donor]
    posts += (DonorPost(**{name: getattr(post, name) for name in DonorPost.model_fields}) for post in kept)
    if not posts:
        raise InputError("No finished episode there has posted, so there is nothing to export.")
    summary = f"Posts: {len(posts):,}. Cohorts: {len(chosen):,}."
    if len(kept) < len(written):
        summary += (
            f" Posts that are left out because their attempts were lost or unfinished: {len(written) - len(kept):,}."
        )
    return posts, summary
