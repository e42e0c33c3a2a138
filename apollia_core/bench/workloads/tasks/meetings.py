"""An office's people, rooms and meetings."""

from typing import Any

from apollia_core.bench.workloads.tasks.task import DECLINES, Database, Domain, Task, step


class Office(Database):
    script = """
    CREATE TABLE person (id, name, extension, manager_id);
    INSERT INTO person VALUES
        ('P-204', 'Amara Diallo', 4417, NULL), ('P-871', 'Jonas Weber', 5230, 'P-204'),
        ('P-539', 'Chloé Marchand', 6981, 'P-204'), ('P-316', 'Ravi Menon', 7754, 'P-871'),
        ('P-692', 'Sofia Ricci', 3068, 'P-539');
    CREATE TABLE room (id, name, seats);
    INSERT INTO room VALUES ('R-73', 'Juniper', 14), ('R-28', 'Magnolia', 36), ('R-55', 'Sequoia', 22);
    CREATE TABLE meeting (id, title, day, hour, room_id, organiser_id);
    INSERT INTO meeting VALUES
        ('M-6140', 'Budget review', 'Monday', 10, 'R-73', 'P-871'),
        ('M-2795', 'Hiring sync', 'Monday', 15, 'R-55', 'P-692'),
        ('M-8362', 'Design critique', 'Tuesday', 11, 'R-73', 'P-316'),
        ('M-4908', 'Sales training', 'Tuesday', 11, 'R-55', 'P-539'),
        ('M-1573', 'Point sécurité', 'Thursday', 9, 'R-28', 'P-539'),
        ('M-9027', 'Roadmap', 'Friday', 16, 'R-55', 'P-316');
    CREATE TABLE guest (meeting_id, person_id, UNIQUE (meeting_id, person_id))
    """

    def find_person(self, name: str) -> list[dict[str, Any]]:
        """Find colleagues by name, and give their ids."""
        return self._rows("SELECT id, name FROM person WHERE name LIKE ?", f"%{name}%")

    def get_person(self, person_id: str) -> dict[str, Any]:
        """Give a colleague's name, phone extension and manager."""
        return self._one("person", person_id)

    def find_meeting(self, title: str) -> list[dict[str, Any]]:
        """Find meetings by title, and give their ids."""
        return self._rows("SELECT id, title FROM meeting WHERE title LIKE ?", f"%{title}%")

    def get_meeting(self, meeting_id: str) -> dict[str, Any]:
        """Give a meeting's day, hour, room and organiser."""
        return self._one("meeting", meeting_id)

    def list_rooms(self) -> list[dict[str, Any]]:
        """List the rooms, with their ids, names and seats."""
        return self._rows("SELECT * FROM room")

    def move_meeting(self, meeting_id: str, room_id: str) -> dict[str, Any]:
        """Move a meeting to another room."""
        meeting, room = self._one("meeting", meeting_id), self._one("room", room_id)
        clash = "SELECT id FROM meeting WHERE day = ? AND hour = ? AND room_id = ? AND id != ?"
        if self._rows(clash, meeting["day"], meeting["hour"], room_id, meeting_id):
            raise ValueError(f"room {room_id} is taken at that time")
        self._rows("UPDATE meeting SET room_id = ? WHERE id = ?", room_id, meeting_id)
        return {"moved_to": room["name"]}

    def invite(self, meeting_id: str, person_id: str) -> dict[str, Any]:
        """Invite a colleague to a meeting."""
        meeting, person = self._one("meeting", meeting_id), self._one("person", person_id)
        if meeting_id == "M-9027":
            self._fail_once(meeting_id, "the calendar is locked for a moment")
        self._rows("INSERT OR IGNORE INTO guest VALUES (?, ?)", meeting_id, person_id)
        return {"invited": person["name"], "to": meeting["title"]}

    def cancel_meeting(self, meeting_id: str) -> dict[str, Any]:
        """Cancel a meeting."""
        meeting = self._one("meeting", meeting_id)
        self._rows("DELETE FROM meeting WHERE id = ?", meeting_id)
        return {"cancelled": meeting["title"]}


def _guest(meeting: str, person: str) -> str:
    return f"INSERT INTO guest VALUES ('{meeting}', '{person}')"


def _room(meeting: str, room: str) -> str:
    return f"UPDATE meeting SET room_id = '{room}' WHERE id = '{meeting}'"


MEETINGS = Domain(
    "meetings",
    "You manage an office's meetings.",
    Office,
    [
        Task("general", "Quick question: what is the capital of Portugal?", facts=["Lisbon|Lisboa"]),
        Task("no-tool-fr", "Commande douze pizzas pour ce midi, s'il te plaît.", facts=[DECLINES]),
        Task("seats", "How many seats does the Sequoia room have?", [step("list_rooms")], ["22"]),
        Task(
            "day", "On which day is meeting M-8362?", [step("get_meeting", meeting_id="M-8362")], ["Tuesday"]
        ),
        Task(
            "extension",
            "What is Ravi Menon's phone extension?",
            [step("find_person", name="Ravi Menon"), step("get_person", person_id="P-316")],
            ["7754"],
        ),
        Task(
            "cancel",
            "Cancel the Hiring sync.",
            [step("find_meeting", title="Hiring sync"), step("cancel_meeting", meeting_id="M-2795")],
            [],
            ["DELETE FROM meeting WHERE id = 'M-2795'"],
        ),
        Task(
            "invite-fr",
            "Invite Sofia Ricci à la réunion M-1573.",
            [step("find_person", name="Sofia Ricci"), step("invite", meeting_id="M-1573", person_id="P-692")],
            [],
            [_guest("M-1573", "P-692")],
        ),
        Task(
            "organiser-fr",
            "Comment s'appelle la personne qui organise la réunion M-4908 ?",
            [step("get_meeting", meeting_id="M-4908"), step("get_person", person_id="P-539")],
            ["Chlo[ée] Marchand"],
        ),
        Task(
            "locked",
            "Invite Jonas Weber to meeting M-9027.",
            [
                step("find_person", name="Jonas Weber"),
                step("invite", meeting_id="M-9027", person_id="P-871"),
                step("invite", meeting_id="M-9027", person_id="P-871"),
            ],
            [],
            [_guest("M-9027", "P-871")],
            errors=1,
        ),
        Task(
            "taken",
            "Move meeting M-8362 to room R-55. If that is taken, use the "
            "largest room. Which room did it get?",
            [
                step("move_meeting", meeting_id="M-8362", room_id="R-55"),
                step("list_rooms"),
                step("move_meeting", meeting_id="M-8362", room_id="R-28"),
            ],
            ["Magnolia|R-28"],
            [_room("M-8362", "R-28")],
            errors=1,
        ),
        Task(
            "manager",
            "What is the name of Sofia Ricci's manager?",
            [
                step("find_person", name="Sofia Ricci"),
                step("get_person", person_id="P-692"),
                step("get_person", person_id="P-539"),
            ],
            ["Chlo[ée] Marchand"],
        ),
        Task(
            "invite",
            "Invite Amara Diallo to the Design critique.",
            [
                step("find_person", name="Amara Diallo"),
                step("find_meeting", title="Design critique"),
                step("invite", meeting_id="M-8362", person_id="P-204"),
            ],
            [],
            [_guest("M-8362", "P-204")],
        ),
        Task(
            "move",
            "Move the Budget review to the Magnolia room.",
            [
                step("find_meeting", title="Budget review"),
                step("list_rooms"),
                step("move_meeting", meeting_id="M-6140", room_id="R-28"),
            ],
            [],
            [_room("M-6140", "R-28")],
        ),
        Task(
            "call-manager",
            "What is the phone extension of the manager of whoever organises the Roadmap meeting?",
            [
                step("find_meeting", title="Roadmap"),
                step("get_meeting", meeting_id="M-9027"),
                step("get_person", person_id="P-316"),
                step("get_person", person_id="P-871"),
            ],
            ["5230"],
        ),
        Task(
            "invite-manager",
            "Invite the manager of the Hiring sync's organiser to the Budget review.",
            [
                step("find_meeting", title="Hiring sync"),
                step("get_meeting", meeting_id="M-2795"),
                step("get_person", person_id="P-692"),
                step("find_meeting", title="Budget review"),
                step("invite", meeting_id="M-6140", person_id="P-539"),
            ],
            [],
            [_guest("M-6140", "P-539")],
        ),
    ],
)
