"""Reads invoices into one line of JSON each. All of them run at once, and one failure stops no other.

python examples/extract.py invoices/*.txt [--model REF] > invoices.jsonl
"""

import argparse
import datetime
import json
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from apollia_core import Runtime
from apollia_core.errors import ApolliaError
from apollia_core.models import resolve

SYSTEM = {"role": "system", "content": "Extract the details of this invoice."}


class Invoice(BaseModel):
    supplier: str = Field(description="The company that sent the invoice.")
    issued: datetime.date
    total: float = Field(description="The amount to pay.")


def main(files: list[Path], model: str) -> None:
    requests = [[SYSTEM, {"role": "user", "content": file.read_text("utf-8-sig")}] for file in files]
    with Runtime(model=resolve(model, progress=True)) as runtime:
        results = runtime.blocking.complete_many(requests, schema=Invoice, temperature=0, progress=True)
    for file, result in zip(files, results, strict=True):
        if isinstance(result, ApolliaError):
            print(f"{file}: {result}", file=sys.stderr)
        else:
            print(json.dumps({"file": str(file), **result.parsed.model_dump(mode="json")}))
    sys.exit(any(isinstance(result, ApolliaError) for result in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Extract the supplier, date and total of invoices.")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    main(**vars(parser.parse_args()))
