"""An HTTP service for one artifact: POST an image to /detect, and get its COCO rows. GET /health says that it is up."""

import argparse
import asyncio
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tornado import httpserver, httputil, netutil, web

from tvm_mrcnn import Error, InputError, Module

MAX_REQUESTS = 256  # in progress, each holding its upload
PATIENCE = 30  # seconds for an upload, and for the requests that are in progress at shutdown


class Health(web.RequestHandler):
    def get(self):
        self.write({"status": "ok"})


@web.stream_request_body
class Detect(web.RequestHandler):
    def initialize(self, module, workers, active, max_upload):
        self.module, self.workers, self.active, self.max_upload = module, workers, active, max_upload
        self.body, self.uploaded = bytearray(), False

    def prepare(self):
        if len(self.active) >= MAX_REQUESTS:
            self.refuse(503, "Too many requests are in progress. Try again.")
        else:
            self.active.add(self)

    def data_received(self, chunk):
        if len(self.body) <= self.max_upload:  # the rest is read and dropped, so that the client gets its answer
            self.body += chunk

    async def post(self):
        self.uploaded = True
        if len(self.body) > self.max_upload:
            self.refuse(413, f"The upload is past the limit of {self.max_upload:,} bytes.")
            return
        try:
            self.write(await asyncio.get_running_loop().run_in_executor(self.workers, self.detect))
        except (InputError, httputil.HTTPInputError) as error:  # anything else is the service's fault, and a 500
            self.refuse(400, str(error))

    def detect(self):
        image, kind, files = bytes(self.body), self.request.headers.get("Content-Type", ""), {}
        if kind.startswith("multipart/form-data"):
            httputil.parse_body_arguments(kind, image, {}, files)
            if len(uploads := [upload for field in files.values() for upload in field]) != 1:
                raise InputError(f"The form holds {len(uploads)} files. Send one.")
            image = uploads[0].body
        found = self.module(image)
        return {"height": found.picture_shape[0], "width": found.picture_shape[1], "detections": found.to_coco()}

    def refuse(self, status, message):
        self.set_status(status)
        self.finish({"error": message})

    def on_finish(self):
        self.active.discard(self)

    def on_connection_close(self):
        super().on_connection_close()
        if not self.uploaded:  # otherwise its image is still waiting, and `on_finish` follows
            self.active.discard(self)


async def serve(args):
    stop, active = asyncio.Event(), set()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # One worker decodes while the other is in the model. More would only hold more decoded images.
    with (
        Module.load(args.artifact, args.threads, max_pixels=args.max_pixels) as module,
        ThreadPoolExecutor(2) as workers,
    ):
        shared = {"module": module, "workers": workers, "active": active, "max_upload": args.max_upload}
        application = web.Application([("/detect", Detect, shared), ("/health", Health)])
        server = httpserver.HTTPServer(application, max_body_size=10 * args.max_upload, body_timeout=PATIENCE)
        server.add_sockets(sockets := netutil.bind_sockets(args.port, args.host, backlog=MAX_REQUESTS))
        print(f"Listening on http://{args.host}:{sockets[0].getsockname()[1]}", flush=True)
        await stop.wait()
        server.stop()
        deadline = time.monotonic() + PATIENCE
        while active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await server.close_all_connections()
        workers.shutdown(cancel_futures=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("artifact", help="the folder that `compile` wrote")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--threads", type=int, help="for the model; without it, the CPUs that the process may use")
    parser.add_argument("--max-upload", type=int, default=10_000_000, help="bytes in a request")
    parser.add_argument("--max-pixels", type=int, default=50_000_000, help="pixels in an image")
    try:
        asyncio.run(serve(parser.parse_args()))
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
