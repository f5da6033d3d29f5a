"""Airflow's UI in headless Chromium."""

from contextlib import contextmanager
from urllib.parse import urljoin

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import chromium

PATIENCE_MS = 180_000


class Browser:
    """One logged-in window. It may load nothing but ``origin``; ``problems`` lists what went wrong."""

    def __init__(self, context, origin):
        self.problems = []
        self.page = context.new_page()
        self.frame = self.page.frame_locator("iframe[title^='MPI']")
        self._origin = origin
        self.page.on("request", self._check_request)
        self.page.on("console", self._check_message)
        self.page.on("pageerror", self._check_error)

    def log_in(self, url, user, password):
        self.page.goto(url)
        self.page.locator("input[name=username]").fill(user)
        self.page.locator("input[name=password]").fill(password)
        self.page.locator("button[type=submit]").click()
        expect(self.page.get_by_role("link", name="MPI Jobs")).to_be_visible()

    def _check_request(self, request):
        # Airflow's own UI may ask for its version before it knows that it is below a path.
        version = request.url == urljoin(self._origin, "/api/v2/version")
        if not (version or request.url.startswith((f"{self._origin}/", "data:", "blob:"))):
            self.problems.append(f"Asked for {request.url}")

    def _check_error(self, error):
        # Airflow 3.2's own UI leaves an error behind when it cancels one of its requests.
        if not (error.stack.startswith("AbortError") and "/mpi/" not in error.stack):
            self.problems.append(error.stack)

    def _check_message(self, message):
        if message.type == "error" and "/mpi/" in message.location["url"]:
            self.problems.append(message.text)


@contextmanager
def browser(origin):
    """Playwright runs an event loop in this thread meanwhile, so it must not outlive a test."""
    expect.set_options(timeout=PATIENCE_MS)
    # No name resolves, so neither the page nor Chromium itself can leave the machine.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    executable = chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=flags) as running,
    ):
        context = running.new_context(
            viewport={"width": 1600, "height": 1100}, locale="en-US", reduced_motion="reduce"
        )
        context.set_default_timeout(PATIENCE_MS)
        yield Browser(context, origin)
