class UnsupportedError(ValueError, NotImplementedError):
    """A valid call that this build cannot do, such as one on a device with no back end."""

    __module__ = "ferrule"
