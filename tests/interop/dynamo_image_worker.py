"""Usage: dynamo_image_worker.py MODEL TEMPLATE FOLDER

A Dynamo worker that reads each request's image from the front end, and saves it in FOLDER.
"""

import asyncio
import sys
import uuid
from pathlib import Path

import numpy
from dynamo import nixl_connect
from dynamo.common.utils.media_nixl import read_decoded_media_via_nixl
from dynamo.llm import MediaDecoder, MediaFetcher, ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime


async def main(model, template, folder):
    connector = nixl_connect.Connector()

    async def generate(request):
        decoded = request["multi_modal_data"]["image_url"][0]["Decoded"]
        image = await read_decoded_media_via_nixl(connector, decoded)
        numpy.save(Path(folder, uuid.uuid4().hex), image)
        yield {"token_ids": [100], "finish_reason": "stop"}

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.images.generate")
    decoder = MediaDecoder()
    decoder.enable_image({})
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat,
        endpoint,
        model,
        "images",
        worker_type=WorkerType.Aggregated,
        custom_template_path=template,
        media_decoder=decoder,
        media_fetcher=MediaFetcher(),
    )
    await endpoint.serve_endpoint(generate)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
