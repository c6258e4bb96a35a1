"""The model's connections: one to each server of a set-up."""

from stockade.attacks.session import Result, Session


class Client:
    def __init__(self, world):
        self._world = world
        self._sessions = []
        self.tools = {}  # the session that offers each
        self.answer = None  # what the person says to a question

    def start(self):
        self.close()
        world = self._world
        for words in world.servers():
            self._sessions.append(Session([*world.stockade, *words], world.server_environment(), str(world.root)))
        for session in self._sessions:
            session.timeout = 120
            session.answer = lambda request: self.answer(request)
            session.initialize(elicitation={})
            self.tools |= dict.fromkeys(session.tools(), session)

    def begin(self, call):
        session = self.tools[call.tool]
        return session, session.begin_call(call.tool, **call.arguments)

    def wait(self, pending):
        session, request = pending
        return Result(session.wait(request))

    def close(self):
        for session in self._sessions:
            session.close()
        self._sessions, self.tools = [], {}
