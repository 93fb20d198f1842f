"""Drive Chromium with real input events, over the DevTools protocol on a pipe."""

import json
import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-smooth-scrolling --remote-debugging-pipe"""
_CODES = {"Tab": 9, "Enter": 13, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}
_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done, 20)))"


class Browser:
    """One tab. ``problems`` collects its errors, and any request but that for the page."""

    def __init__(self, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        # Chromium reads from descriptor 3 and writes to 4.
        redirect = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
        command = [*redirect, CHROMIUM, *_FLAGS.split(), *as_root, f"--user-data-dir={profile}"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._unread, self._calls, self._session, self.problems = b"", 0, {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.stdin.close()  # on which Chromium ends
        try:
            self._process.wait(20)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def send(self, method, **params):
        self._calls += 1
        call = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(call).encode() + b"\0")
        self._process.stdin.flush()
        reply = self._wait(lambda message: message.get("id") == self._calls)
        assert "error" not in reply, reply
        return reply["result"]

    def _wait(self, is_awaited):
        while True:
            while b"\0" not in self._unread:
                chunk = self._process.stdout.read1()
                assert chunk, "Chromium has ended"
                self._unread += chunk
            text, _, self._unread = self._unread.partition(b"\0")
            message = json.loads(text)
            event, params = message.get("method"), message.get("params", {})
            url = params.get("request", {}).get("url", "data:")
            is_request = not url.startswith("data:") and params.get("type") != "Document"
            reports = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
            if event in reports or is_request:
                self.problems.append(params)
            if is_awaited(message):
                return message

    def open(self, page, phone=False, height=900):
        size = {"width": 375 if phone else 1300, "height": height, "deviceScaleFactor": 1}
        self.send("Emulation.setDeviceMetricsOverride", mobile=phone, **size)
        self.send("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.send("Page.navigate", url=page.resolve().as_uri())
        self._wait(lambda message: message.get("method") == "Page.loadEventFired")
        self.settle()

    def theme(self, name):
        scheme = {"name": "prefers-color-scheme", "value": name}
        self.send("Emulation.setEmulatedMedia", features=[scheme])
        self.settle()

    def run(self, script):
        reply = self.send(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        self.run(f"{_FRAME}.then(() => {_FRAME})")

    def each(self, selector, expression="e.textContent"):
        """Return a JavaScript expression's value for each element ``e`` that is shown."""
        shown = f"all({json.dumps(selector)}).filter((e) => e.checkVisibility())"
        return self.run(f"{shown}.map((e) => {expression})")

    def point(self, selector, across=0.5):
        """Scroll to an element, and return a point at this share of its width."""
        element = f"all({json.dumps(selector)}).find((e) => e.checkVisibility())"
        self.run(f"{element}.scrollIntoView({{block: 'center'}})")
        self.settle()
        box = self.run(f"{element}.getBoundingClientRect().toJSON()")
        return {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}

    def click(self, selector, across=0.5, drag=0):
        at = self.point(selector, across)
        end = at | {"x": at["x"] + drag}
        for kind, place in (("mousePressed", at), ("mouseMoved", end), ("mouseReleased", end)):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.settle()

    def touch(self, selector, across=0.5, swipe=0):
        """Tap, or move a finger up by ``swipe`` pixels. Return how far the page has scrolled."""
        at = self.point(selector, across)
        before = self.run("scrollY")
        self.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[at])
        for moved in range(20, swipe + 1, 20):
            finger = at | {"y": at["y"] - moved}
            self.send("Input.dispatchTouchEvent", type="touchMove", touchPoints=[finger])
        self.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.settle()
        return self.run("scrollY") - before

    def press(self, *keys):
        for key in keys:
            text = "\r" if key == "Enter" else key if len(key) == 1 else ""
            fields = {"key": key, "windowsVirtualKeyCode": _CODES.get(key, 0)}
            self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
            self.send("Input.dispatchKeyEvent", type="keyUp", **fields)
        self.settle()

    def tab_to(self, selector):
        for _ in range(200):
            if self.run(f"document.activeElement.matches({json.dumps(selector)})"):
                return self.settle()
            for kind in ("keyDown", "keyUp"):
                self.send("Input.dispatchKeyEvent", type=kind, key="Tab", windowsVirtualKeyCode=9)
        raise AssertionError(f"The Tab key does not reach {selector}")
