"""One process pulls three scattered blocks out of another's memory."""

import multiprocessing

import towline

BLOCK = 8


def pull(metadata: bytes) -> None:
    words = bytearray(3 * BLOCK)
    with towline.Agent("reader") as agent:
        owner = agent.connect(metadata)
        wanted = owner["words"].blocks(BLOCK)[[2, 4, 0]]
        transfer = agent.read(wanted, into=agent.register(words), notify=b"done").wait(timeout=10)
        print(*words.decode().split(), owner.name, "over", transfer.transport)


def main() -> None:
    words = b"the     unused  hello   other   from    "
    with towline.Agent("owner") as agent:
        agent.register(words, name="words")
        reader = multiprocessing.get_context("spawn").Process(target=pull, args=(agent.metadata(),))
        reader.start()
        # The read needs nothing from this thread. The notification says that it is over.
        (notification,) = agent.notifications(timeout=30)
        reader.join()
        print(notification.sender, "is", notification.message.decode())


if __name__ == "__main__":
    main()
