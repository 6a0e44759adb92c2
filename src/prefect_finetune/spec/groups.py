"""What keeps a dataset's training rows together when some are held out, or set aside from training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

GROUPS_FILE = "groups.parquet"


@dataclass(frozen=True)
class Groups:
    prints: NDArray[np.uint64]
    """The same number for the rows of one group."""
    times: NDArray[np.float64] | None = None
    """If there are any, the newest rows are taken first."""

    def only(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> Self:
        return type(self)(self.prints[rows], None if self.times is None else self.times[rows])

    def write(self, folder: Path) -> None:
        columns = {"group": self.prints} | ({} if self.times is None else {"time": self.times})
        pq.write_table(pa.table(columns), folder / GROUPS_FILE)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """A dataset has none if only its repeated rows belong together."""
        if not (folder / GROUPS_FILE).exists():
            return None
        return cls(*(column.to_numpy() for column in pq.read_table(folder / GROUPS_FILE).columns))


def newest_rows(times: NDArray[np.float64], count: int) -> NDArray[np.bool_]:
    """Rows of one time stay together, and the oldest are never taken."""
    return np.asarray((times >= np.sort(times)[-count]) & (times > times.min()))
