import json

import pytest
import s3fs

from shardmill.errors import InputError
from shardmill.store.objects import Store
from shardmill.store.probe import check_writable
from support.loading import ids_of, small_loader
from support.s3_proxy import forget_credentials, proxied
from support.sources import listed, rows
from support.versions import labelled, publish


def test_a_public_bucket_is_read_without_credentials(bucket, moto_endpoint, tmp_path, monkeypatch):
    publish(bucket, samples := labelled(3))
    Store(bucket).write("photos/cat/1.jpg", samples[0]["data"])
    name = bucket.removeprefix("s3://")
    grant = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
    s3fs.S3FileSystem().call_s3("put_bucket_policy", Bucket=name, Policy=policy)
    forget_credentials(monkeypatch, tmp_path)
    with proxied(moto_endpoint, monkeypatch) as proxy:
        signed = []
        proxy.fault = lambda request: signed.append("Authorization" in request.headers)
        assert len(ids_of(small_loader(f"{bucket}/datasets/pets", num_workers=1))) == 3
        assert rows(listed(tmp_path, {"kind": "folder", "uri": f"{bucket}/photos"}), "key") == ["cat/1.jpg"]
        assert signed and not any(signed)

        proxy.fault = lambda request: 403
        with pytest.raises(InputError, match="No AWS credentials were found"):
            check_writable(Store(bucket))
