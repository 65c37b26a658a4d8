"""The error that Serrate raises for a mistake that its user can mend."""


class SerrateError(ValueError):
    """Bad input or settings. The message names the thing, the rule and the fix."""
