"""``make_secrets.py FOLDER DATABASE_ADDRESS`` generates the deployment's passwords and keys, once."""

import base64
import json
import secrets
import sys
from pathlib import Path


def main(folder: Path, database_address: str) -> None:
    if (folder / "airflow.cfg").exists():
        return
    database_password = secrets.token_hex(24)
    files = {
        "postgres-password": database_password,
        "passwords.json": json.dumps({"admin": secrets.token_urlsafe(12)}) + "\n",
        # Last, since it marks the set as complete.
        "airflow.cfg": f"""\
[database]
sql_alchemy_conn = postgresql+psycopg2://airflow:{database_password}@{database_address}/airflow
[core]
fernet_key = {base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()}
[api]
secret_key = {secrets.token_hex(32)}
[api_auth]
jwt_secret = {secrets.token_hex(64)}
""",
    }
    for name, text in files.items():
        # Airflow's user is in root's group, and opens the password file for writing.
        (folder / name).touch()
        (folder / name).chmod(0o660)
        (folder / name).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
