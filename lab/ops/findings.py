"""What an explanation consists of."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cause:
    name: str  # stable, for scripts
    what: str  # what the backend did
    fix: str  # the argument or the step to change
    exact: bool = True  # False: it matches the errors in size, but does not reproduce them


@dataclass
class Explanation:
    problems: list[str] = field(default_factory=list)  # the verdict's; none if the backend agrees
    causes: list[Cause] = field(default_factory=list)  # all of them together
    evidence: list[str] = field(default_factory=list)
    alternatives: list[Cause] = field(default_factory=list)  # these fit just as well
    unexplained: list[str] = field(default_factory=list)  # the tensors that are still wrong
    where: list[str] = field(default_factory=list)
    tried: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        if not self.problems:
            return "agrees"
        if not self.causes:
            return "nothing fits"
        if self.unexplained:
            return "partly explained"
        return "explained" if all(cause.exact for cause in self.causes) else "likely"

    def lines(self) -> list[tuple[str, str]]:
        """The explanation as labelled sentences."""
        lines = [("Problem", problem) for problem in self.problems]
        for cause in self.causes:
            lines += [("Cause" if cause.exact else "Likely", f"{cause.what} [{cause.name}]")]
            lines += [("Fix", cause.fix)]
        lines += [("Evidence", text) for text in self.evidence]
        for cause in self.alternatives:
            lines += [("Or", f"on this case the same output comes if {cause.what} [{cause.name}]")]
        if self.problems and self.unexplained:
            what, tried = ", ".join(self.unexplained), f" ({self.tried} tried)" * bool(self.tried)
            lines += [("Unknown", f"no known mistake gives the backend's {what}{tried}")]
        return lines + [("Where", x) for x in self.where] + [("Note", x) for x in self.notes]
