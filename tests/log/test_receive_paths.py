"""natsoc receives through a private hook of nats-py, or else through its public API."""

from nats.aio.client import Client

from tests.log.support import commit, on, once, put, sequences


async def messages_that_nats_py_handles(site):
    nc = await site.client()
    await put(await site.log(nc), "order.1")
    return nc.stats["in_msgs"]


@once
async def test_the_hook_is_in_use_with_the_installed_nats_py(site):
    assert await messages_that_nats_py_handles(site) == 0


@on("public")
async def test_the_fallback_is_in_use_where_these_tests_ask_for_it(site):
    assert await messages_that_nats_py_handles(site) > 0


@once
async def test_a_hook_of_another_shape_is_left_alone(site):
    class Changed(Client):
        async def _process_msg(self, *arguments, **options):
            await super()._process_msg(*arguments, **options)

    nc = Changed()
    await nc.connect(site.url)
    try:
        async with site.new_log().connect(nc) as log:
            assert "_process_msg" not in vars(nc)
            await commit(log, "order.1", "order.2")
            assert await sequences(log.replay()) == [1, 2]
    finally:
        await nc.close()


@on("hook", "public")
async def test_the_same_switch_decides_how_messages_are_sent(site, request):
    nc = await site.client()
    await commit(await site.log(nc), "order.1", "order.2")
    assert (nc.stats["out_msgs"] > 0) == (request.node.callspec.params["site"] == "public")
