"""Drives headless Chromium over its debugging pipe, with nothing but the standard library."""

import base64
import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


def find_chromium():
    return next(filter(None, map(shutil.which, PROGRAMS)), None)


class Browser:
    """One tab. `problems` collects script errors, dialogs and requests for other files."""

    def __init__(self):
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        commands_in, commands_out = os.pipe()
        replies_in, replies_out = os.pipe()

        def place_pipes():
            ends = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (commands_in, replies_out)]
            os.dup2(ends[0], 3)
            os.dup2(ends[1], 4)

        # Chromium has no sandbox under root, which is how CI runs it.
        flags = ["--no-sandbox"] if os.geteuid() == 0 else []
        flags += ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--hide-scrollbars"]
        flags += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-dev-shm-usage"]
        self.process = subprocess.Popen(
            [find_chromium(), *flags, f"--user-data-dir={self.profile.name}", "about:blank"],
            preexec_fn=place_pipes,
            close_fds=False,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        os.close(commands_in)
        os.close(replies_out)
        self.commands, self.replies = commands_out, replies_in
        self.unread = b""
        self.last_id = 0
        self.session = self.url = None
        self.loaded = False
        self.problems = []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)[
            "sessionId"
        ]
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self.session = None
        self.send("Browser.close", {})
        self.process.wait(timeout=30)
        os.close(self.commands)
        os.close(self.replies)
        self.profile.cleanup()

    def send(self, method, parameters):
        self.last_id += 1
        message = {"id": self.last_id, "method": method, "params": parameters}
        if self.session:
            message["sessionId"] = self.session
        os.write(self.commands, json.dumps(message).encode() + b"\0")
        return self.last_id

    def receive(self):
        while b"\0" not in self.unread:
            piece = os.read(self.replies, 1 << 20)
            if not piece:
                raise RuntimeError("Chromium has stopped")
            self.unread += piece
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        method, details = message.get("method"), message.get("params")
        if method == "Page.loadEventFired":
            self.loaded = True
        elif method == "Page.javascriptDialogOpening":
            self.problems.append(details)
            self.send("Page.handleJavaScriptDialog", {"accept": False})
        elif method in ("Runtime.exceptionThrown", "Log.entryAdded") or (
            method == "Network.requestWillBeSent"
            and details["request"]["url"] not in (self.url, "data:,")
        ):
            self.problems.append(details)
        return message

    def call(self, method, **parameters):
        wanted = self.send(method, parameters)
        while (reply := self.receive()).get("id") != wanted:
            pass
        if "error" in reply:
            raise RuntimeError(f"{method}: {reply['error']}")
        return reply["result"]

    def open(self, path, width=1280, height=900, scheme="light"):
        """Returns once the page has been drawn."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        self.url, self.loaded = Path(path).resolve().as_uri(), False
        self.call("Page.navigate", url=self.url)
        while not self.loaded:
            self.receive()
        self.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in reply:
            raise RuntimeError(f"{script}: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter((e) => e.offsetParent).map((e) => e.innerText)")

    def text(self, selector):
        return "".join(self.texts(selector))

    def mouse(self, kind, selector, across):
        box = self.evaluate(
            f"{{const e = document.querySelector({json.dumps(selector)});"
            "e.scrollIntoView({block: 'nearest'}); e.getBoundingClientRect().toJSON()}"
        )
        place = {"x": box["x"] + box["width"] * across, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def drag(self, selector, start, end):
        """The places are shares of the element's width."""
        self.mouse("mousePressed", selector, start)
        self.mouse("mouseMoved", selector, end)
        self.mouse("mouseReleased", selector, end)

    def click(self, selector, across=0.5):
        self.drag(selector, across, across)

    def press(self, key, code=0, text=""):
        for kind in ("keyDown", "keyUp"):
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, text=text
            )

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
