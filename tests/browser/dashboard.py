"""The dashboard in one tab, driven by the names that a user sees."""

import json

from playwright.sync_api import expect

BUSY = "busy"
HTML = "<img src=x onerror=alert(1)><b>"  # with no slash, so that it can be a file's name
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 700}
VIEWS = ["Fleet", "Models", "Requests", "Keys and usage", "Playground"]
MAX_TABS = 400


class Dashboard:
    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.requested, self._faults, self._base = [], [], url.removesuffix("ui").rstrip("/")
        self._other_origins = ["data:"]
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("pageerror", lambda error: self._faults.append(error.stack))
        page.on("dialog", lambda dialog: self._faults.append(dialog.message))
        page.on("console", self._note_violation)
        page.goto(url)
        self.view = page.locator("main > section:not([hidden])")
        self.warning, self.notices = page.locator("#warning"), page.locator(".notice")

    def _note_violation(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self._faults.append(message.text)

    def may_also_reach(self, url):
        self._other_origins.append(url)

    def check_and_close(self):
        markup = self.page.locator("b, i, img:not([src^='data:image/'])").count()
        self.page.context.close()
        foreign = [url for url in self.requested if not url.startswith((self._base, *self._other_origins))]
        assert (markup, self._faults, foreign) == (0, [], [])

    def try_key(self, key):
        self.page.get_by_label("Your key").fill(key)
        self.page.get_by_role("button", name="Unlock").click()

    def unlock(self, key):
        self.try_key(key)
        expect(self.button("Lock")).to_be_visible()

    def go(self, view):
        tab = self.page.get_by_role("link", name=view, exact=True)
        tab.click()
        expect(tab).to_have_attribute("aria-current", "page")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.view.get_by_label(label, exact=True)

    def row(self, model):
        return self.view.locator("tbody").filter(has=self.button(model))

    def state(self, model):
        return self.row(model).locator("td.state")

    def card(self, node):
        return self.page.get_by_role("article", name=node, exact=True)

    def await_updates(self, count=2, route="dashboard/changes"):
        for _ in range(count):
            with self.page.expect_response(lambda response: route in response.url):
                pass

    def set_event_time(self, seconds):
        """Fixes the time on each later event, by which the page tells a double press from two presses."""
        getter = f"{{get: () => {seconds * 1000}, configurable: true}}"
        self.page.evaluate(f"void Object.defineProperty(Event.prototype, 'timeStamp', {getter})")

    def rank(self, question, model=None):
        if model:
            self.field("Model").select_option(model)
        self.field("Question").fill(question)
        self.button("Rank").click()

    def select_tool(self, name):
        """Gives its part of the list."""
        item = self.view.locator(".ranked > li").filter(
            has=self.page.locator(".tool").get_by_text(name, exact=True)
        )
        item.locator(".tool").click()
        return item

    def say(self, *script):
        """The fake backend takes a message that is a JSON list for its script."""
        self.field("Message").fill(json.dumps(script))
        self.button("Send").click()
        return self.view.get_by_role("log", name="Conversation")

    def focused(self):
        return self.page.evaluate(
            """() => {
                const node = document.activeElement;
                return node.ariaLabel ?? node.labels?.[0]?.textContent ?? node.textContent;
            }"""
        )

    def tab_to(self, start_of_name, key="Tab"):
        for _ in range(MAX_TABS):
            self.page.keyboard.press(key)
            if self.focused().startswith(start_of_name) and self.page.evaluate(
                "document.activeElement != document.body"
            ):
                return
        raise AssertionError(f"the keyboard does not reach {start_of_name}")

    def press(self, start_of_name, key="Tab"):
        self.tab_to(start_of_name, key)
        self.page.keyboard.press("Enter")

    def overflow(self):
        """How many pixels the page is wider than its window."""
        return self.page.evaluate(
            "document.documentElement.scrollWidth - document.documentElement.clientWidth"
        )
