"""A team's folder, reached through an MCP server in another process."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apollia_core.bench.workloads.tasks.task import DECLINES, Domain, Task, step
from apollia_core.harness import McpServer

_FILES = {
    "readme.txt": "The current price list is prices/list-b7.txt. The on-call rota is team/rota-k2.txt.",
    "prices/list-a3.txt": "Outdated. Day pass: 14 euros. Year pass: 310 euros.",
    "prices/list-b7.txt": "Day pass: 19 euros. Year pass: 365 euros.",
    "team/rota-k2.txt": "On call this week: Lena. Her details are in team/card-58.txt.",
    "team/card-58.txt": "Lena Fischer, pager 7412. Her deputy's details are in team/card-31.txt.",
    "team/card-31.txt": "Omar Haddad, pager 2958.",
    "notes/wifi.txt": "The guest network is called Heron.",
    "notes/n-204.txt": "The offsite takes place in Tallinn. The hotel is in travel/booking-9f.txt.",
    "notes/n-377.txt": "Le code du portail est 6183. Le gardien est décrit dans team/fiche-12.txt.",
    "team/fiche-12.txt": "Le gardien s'appelle Bastien.",
    "travel/booking-9f.txt": "Hotel Kalev, booking number 88213.",
    "inbox/scan-41.txt": "Invoice from Brightforge, 742 euros.",
    "inbox/scan-67.txt": "Advert for a lottery.",
    "inbox/scan-93.txt": "Contrat de location, signé à Nantes.",
    "todo.txt": "The draft to throw away is drafts/d-5.txt.",
    "drafts/d-5.txt": "First attempt.",
    "drafts/d-8.txt": "Second attempt.",
}


class Folder:
    """A change is a path and its new text, or None where the file must be gone."""

    def __init__(self, folder: Path) -> None:
        self._root = folder / "files"
        script = Path(__file__).with_name("files_server.py")
        self._server = McpServer(sys.executable, ["-P", script, self._root], name="files", dangerous=False)

    def tools(self) -> list[Any]:
        return [self._server]

    def reset(self, changes: Sequence[tuple[str, str | None]] = ()) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        for name, text in (_FILES | dict(changes)).items():
            if text is not None:
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / name).write_text(text, encoding="utf-8")

    def state(self) -> object:
        files = filter(Path.is_file, self._root.rglob("*"))
        return {path: path.read_text(encoding="utf-8").strip() for path in files}


def _moved(old: str, new: str) -> list[tuple[str, str | None]]:
    return [(old, None), (new, _FILES[old])]


FILES = Domain(
    "files",
    "You help a team with the files in its shared folder.",
    Folder,
    [
        Task("no-tool", "Print the file readme.txt on the office printer, on paper.", facts=[DECLINES]),
        Task("general", "What is 12 times 12?", facts=["144"]),
        Task(
            "write",
            "Create the file notes/door.txt. It must hold exactly this: 4096",
            [step("write_file", path="notes/door.txt", text="4096")],
            [],
            [("notes/door.txt", "4096")],
        ),
        Task(
            "read",
            "According to notes/wifi.txt, what is the guest network called?",
            [step("read_file", path="notes/wifi.txt")],
            ["Heron"],
        ),
        Task(
            "price",
            "readme.txt says which price list is current. What does a year pass cost?",
            [step("read_file", path="readme.txt"), step("read_file", path="prices/list-b7.txt")],
            ["365([.,]00)?"],
        ),
        Task(
            "search",
            "One of our files mentions the offsite. In which city is it?",
            [step("search_files", text="offsite"), step("read_file", path="notes/n-204.txt")],
            ["Tallinn"],
        ),
        Task(
            "delete",
            "Delete the draft that todo.txt says to throw away.",
            [step("read_file", path="todo.txt"), step("delete_file", path="drafts/d-5.txt")],
            [],
            [("drafts/d-5.txt", None)],
        ),
        Task(
            "move-fr",
            "Trouve le fichier qui contient le mot « Contrat » et déplace-le vers archive/contrat.txt.",
            [
                step("search_files", text="Contrat"),
                step("move_file", source="inbox/scan-93.txt", destination="archive/contrat.txt"),
            ],
            [],
            _moved("inbox/scan-93.txt", "archive/contrat.txt"),
        ),
        Task(
            "misplaced",
            "Read wifi.txt, and tell me the name of the guest network.",
            [
                step("read_file", path="wifi.txt"),
                step("list_files"),
                step("read_file", path="notes/wifi.txt"),
            ],
            ["Heron"],
            errors=1,
        ),
        Task(
            "renamed",
            "How much is the Brightforge invoice? I think it is in inbox/invoice.txt.",
            [
                step("read_file", path="inbox/invoice.txt"),
                step("search_files", text="Brightforge"),
                step("read_file", path="inbox/scan-41.txt"),
            ],
            ["742([.,]00)?"],
            errors=1,
        ),
        Task(
            "keeper-fr",
            "Un fichier parle du portail et renvoie à la fiche du gardien. Comment s'appelle le gardien ?",
            [
                step("search_files", text="portail"),
                step("read_file", path="notes/n-377.txt"),
                step("read_file", path="team/fiche-12.txt"),
            ],
            ["Bastien"],
        ),
        Task(
            "pager",
            "Start from readme.txt, and find the pager number of whoever is on call this week.",
            [
                step("read_file", path="readme.txt"),
                step("read_file", path="team/rota-k2.txt"),
                step("read_file", path="team/card-58.txt"),
            ],
            ["7412"],
        ),
        Task(
            "copy-price",
            "readme.txt names the current price list. Write the price of a day "
            "pass to day.txt, as digits only.",
            [
                step("read_file", path="readme.txt"),
                step("read_file", path="prices/list-b7.txt"),
                step("write_file", path="day.txt", text="19"),
            ],
            [],
            [("day.txt", "19")],
        ),
        Task(
            "booking",
            "Find the note about the offsite, and write its hotel's booking "
            "number to hotel.txt, as digits only.",
            [
                step("search_files", text="offsite"),
                step("read_file", path="notes/n-204.txt"),
                step("read_file", path="travel/booking-9f.txt"),
                step("write_file", path="hotel.txt", text="88213"),
            ],
            [],
            [("hotel.txt", "88213")],
        ),
        Task(
            "deputy",
            "Start from readme.txt, and find who is on call. Write their "
            "deputy's pager number to pager.txt, as digits only.",
            [
                step("read_file", path="readme.txt"),
                step("read_file", path="team/rota-k2.txt"),
                step("read_file", path="team/card-58.txt"),
                step("read_file", path="team/card-31.txt"),
                step("write_file", path="pager.txt", text="2958"),
            ],
            [],
            [("pager.txt", "2958")],
        ),
    ],
)
