"""The errors that tvm_ep raises itself. Inside a session they cross ORT as a status."""


class TvmEpError(RuntimeError):
    """A fault that is not the caller's. ORT reports it as `Fail`."""


class OptionError(TvmEpError, ValueError):
    """A provider name, option or target that cannot be used."""


class InvalidInputError(TvmEpError, ValueError):
    """Inputs that the model cannot take. ORT reports it as `InvalidArgument`."""


class CompileError(TvmEpError):
    """Code could not be generated or linked."""


class CompileForbiddenError(TvmEpError):
    """Code is needed, and `session.disable_model_compile` is set."""


class FormatError(TvmEpError):
    """Stored data that cannot be used. ORT reports it as `InvalidGraph`."""
