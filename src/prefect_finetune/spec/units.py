"""Times, prices, sizes and counts in words."""

from datetime import timedelta


def describe_seconds(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(timedelta(seconds=round(seconds)))


def describe_dollars(dollars: float | None) -> str:
    return "unknown" if dollars is None else f"${dollars:,.3f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"


def describe_mib(mib: int | None) -> str:
    if mib is None:
        return ""
    return f"{mib} MiB" if mib < 1000 else f"{mib / 1024:.3g} GiB" if mib < 102400 else f"{mib / 1024:,.0f} GiB"


def describe_bytes(count: int) -> str:
    return describe_mib(count // 2**20) if count >= 2**20 else f"{count / 1024:.0f} KiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
