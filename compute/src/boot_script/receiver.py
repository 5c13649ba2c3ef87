# Takes the file with this size and SHA-256 from whoever brings it first.
import hashlib, os, socket, sys, tempfile, threading
port, size, wanted, target = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
def take(peer):
    with peer, tempfile.NamedTemporaryFile(dir=os.path.dirname(target)) as file:
        peer.settimeout(30)
        peer.sendall(b"solopod-receiver " + wanted.encode())
        digest = hashlib.sha256()
        while file.tell() < size:
            chunk = peer.recv(min(size - file.tell(), 1 << 20))
            if not chunk: return
            digest.update(chunk), file.write(chunk)
        if digest.hexdigest() == wanted:
            file.flush(), os.fchmod(file.fileno(), 0o755), os.replace(file.name, target), os._exit(0)
def serve(server):
    while True:
        try: take(server.accept()[0])
        except OSError: pass
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
server.bind(("", port)), server.listen()
for _ in range(8): threading.Thread(target=serve, args=(server,), daemon=True).start()
threading.Event().wait(1800)
os._exit(1)
