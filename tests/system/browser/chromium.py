"""Chromium, through chromedriver's W3C protocol on loopback."""

import base64
import json
import os
import re
import subprocess
import urllib.request
from contextlib import contextmanager

from tests.support.commands import program, running

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Browser:
    def __init__(self, url):
        self._url = url
        capabilities = {
            "goog:chromeOptions": {"binary": program("chromium"), "args": FLAGS},
            "unhandledPromptBehavior": "dismiss",
            "goog:loggingPrefs": {"performance": "ALL", "browser": "ALL"},
        }
        session = self.call("/session", capabilities={"alwaysMatch": capabilities})
        self._url += f"/session/{session['sessionId']}"

    def call(self, path, method="POST", **fields):
        request = urllib.request.Request(
            self._url + path, json.dumps(fields).encode(), method=method
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=100) as reply:
            return json.load(reply)["value"]

    def devtools(self, command, **parameters):
        return self.call("/goog/cdp/execute", cmd=command, params=parameters)

    def open(self, path, width=1200, scheme="light"):
        """Gives what the page did: its requests, its dialogs, and its lines on the console."""
        self.call("/url", url="about:blank")  # which dismisses a dialog that is left
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.devtools("Emulation.setDeviceMetricsOverride", **screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.devtools("Emulation.setEmulatedMedia", features=features)
        self._doings()
        self.call("/url", url=path.as_uri())
        return [each for each in self._doings() if each not in (path.as_uri(), "data:,")]

    def _doings(self):
        log = self.call("/se/log", type="performance")
        events = [json.loads(entry["message"])["message"] for entry in log]
        return [
            *(
                e["params"]["request"]["url"]
                for e in events
                if e["method"] == "Network.requestWillBeSent"
            ),
            *("dialog" for e in events if e["method"] == "Page.javascriptDialogOpening"),
            *(entry["message"] for entry in self.call("/se/log", type="browser")),
        ]

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def click(self, selector):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/click")

    def screenshot(self, height=None):
        width, whole = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height or whole, "scale": 1}
        shot = self.devtools("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(shot["data"])


@contextmanager
def chromium():
    with running(
        [program("chromedriver"), "--port=0"], stdout=subprocess.PIPE, stderr=None
    ) as driver:
        port = next(
            filter(None, (re.search(r"successfully on port (\d+)", line) for line in driver.stdout))
        )
        browser = Browser(f"http://127.0.0.1:{port[1]}")
        try:
            yield browser
        finally:
            browser.call("", "DELETE")
