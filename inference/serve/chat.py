"""Chat completions: turns a body into a job, and its tokens into messages."""

from .completions import ChatAnswer, make_job
from .errors import RequestError
from .executor import in_executor
from .gate import Ticket
from .schemas import ChatBody


async def start(ticket: Ticket, body: ChatBody) -> ChatAnswer:
    generator = ticket.choose_model(body.model, "generate").generator
    assert generator is not None
    if body.top_logprobs and not body.logprobs:
        raise RequestError(400, "'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
    ticket.reserve(body.n)
    ids = await in_executor(generator.chat_prompt, [message.for_template() for message in body.messages])
    max_tokens, logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
    job = await in_executor(make_job, generator, ticket.model.adapter, body, [ids], max_tokens, logprobs)
    return ChatAnswer(generator, ticket, body, job)
