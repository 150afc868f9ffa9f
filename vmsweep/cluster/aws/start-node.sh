# This is the end of a node's user data. It runs as root, after lines that set role, bucket, region, key and install_system.

fetch_or_put='
import os, sys, boto3
action, region, bucket, key, path = sys.argv[1:]
s3 = boto3.client("s3", region, endpoint_url=os.environ.get("AWS_ENDPOINT_URL"))
s3.download_file(bucket, key, path) if action == "get" else s3.upload_file(path, bucket, key)'

# A node that cannot serve must not cost money, and shutting down terminates it.
finish() {
    tail -n 200 /var/log/vmsweep.log > /var/log/vmsweep-end.log
    timeout 60 python3 -c "$fetch_or_put" put "$region" "$bucket" "logs/$role" /var/log/vmsweep-end.log || true
    poweroff
}

# An older boto3, as an image may have it, does not try again after a download has broken off.
fetch_kit() {
    for attempt in 1 2 3 4 5; do
        python3 -c "$fetch_or_put" get "$region" "$bucket" setup/kit.zip "$1" && return
        sleep "$attempt"
    done
    return 1
}

serve() {
    trap finish EXIT
    set -eu
    # User data runs only at the first boot, so the script installs itself for the later ones.
    [ "$0" -ef /var/lib/cloud/scripts/per-boot/vmsweep ] || install -D "$0" /var/lib/cloud/scripts/per-boot/vmsweep
    for attempt in 1 2 3 4 5; do # The image's own first update may hold apt's lock.
        timeout 900 bash -c "$install_system" install-system python3-boto3 && break
        [ "$attempt" != 5 ]
        sleep 20
    done
    id vmsweep 2> /dev/null || useradd --create-home --shell /bin/bash --password '*' vmsweep
    if getent group kvm; then usermod -aG kvm vmsweep; fi
    install -d -o vmsweep -m 700 ~vmsweep/.ssh
    echo "$key" > ~vmsweep/.ssh/authorized_keys
    fetch_kit ~vmsweep/kit.zip
    chown vmsweep ~vmsweep/kit.zip ~vmsweep/.ssh/authorized_keys
    chmod 600 ~vmsweep/kit.zip
    cd /
    ulimit -n "$(ulimit -Hn)"
    runuser -u vmsweep -- python3 -I ~vmsweep/kit.zip "$role"
}

(serve) > /var/log/vmsweep.log 2>&1 < /dev/null &
