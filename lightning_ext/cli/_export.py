"""The ``export`` command."""

from jsonargparse import ArgumentError

from lightning_ext._core import InputError, for_terminal
from lightning_ext.cli._commands import import_from_here
from lightning_ext.cli._mistyped import refusal
from lightning_ext.cli._parser import Parser
from lightning_ext.cli._restore import DEFAULT_MODEL, peek, restore_model
from lightning_ext.export import export_onnx
from lightning_ext.modules import MaskedLossModule, read_checkpoint


def run(arguments: list[str]) -> None:
    """Parse the arguments and write the folder."""
    import_from_here()
    parser = Parser(prog="lightning-ext export", arguments=arguments, exit_on_error=False)
    parser.add_argument("--ckpt_path", type=str)
    parser.add_argument("--output", type=str, default="model")
    parser.add_argument("--trust_checkpoint", type=bool, default=True)
    parser.add_argument("--model", type=MaskedLossModule, default=DEFAULT_MODEL)
    try:
        options = parser.parse_args(arguments)
    except ArgumentError as error:
        raise refusal("export", parser, arguments, error) from None
    if (path := peek(arguments)) is None:
        raise InputError("export needs a trained model. Pass --ckpt_path.")
    model = restore_model(read_checkpoint(path), options.model, trusted=options.trust_checkpoint)
    folder = export_onnx(model, options.output)  # type: ignore[arg-type]  # it refuses the others
    print(for_terminal(f"Export: {folder} (checked against the model)"))
    print('To serve it: pip install onnxruntime "tokenizers<1"')
