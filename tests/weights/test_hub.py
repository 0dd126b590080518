import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file
from torch import nn

import unpause
from unpause.config.init import Init
from unpause.weights.starting import load_init


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub that holds whatever lies under the returned folder, as REVISION/FILE."""

    def download(repository, name, revision):
        if (path := tmp_path / (revision or "main") / name).exists():
            return str(path)
        raise errors.EntryNotFoundError(name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("hf://owner/model", "main/model.safetensors"),
        ("hf://owner/model@v1.0/unet", "v1.0/unet/diffusion_pytorch_model.safetensors"),
        ("hf://owner/model/svd_xt.safetensors", "main/svd_xt.safetensors"),
    ],
)
def test_address_leads_to_its_file(hub, address, file):
    with pytest.raises(unpause.Refused, match="does not exist"):
        unpause.load_weights(address)
    (hub / file).parent.mkdir(parents=True)
    save_file({"w": torch.ones(1)}, hub / file)
    assert unpause.load_weights(address) == {"w": 1}


def test_unreachable_hub_does_not_pass_for_a_missing_file(tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    save_file({"bias": torch.ones(1)}, tmp_path / "other.safetensors")
    init = Init.model_validate({"from": ["hf://owner/model", str(tmp_path / "other.safetensors")]})
    with pytest.raises(unpause.Refused, match="out of reach"):
        load_init(nn.Linear(1, 1), init)


@pytest.mark.parametrize(("address", "message"), [("hf://model", "hf://OWNER/MODEL"), ("s3://bucket/a.ckpt", "URL")])
def test_other_addresses_are_refused(address, message):
    with pytest.raises(unpause.Refused, match=message):
        unpause.load_weights(address)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, after), Block(after, after))
            for before, after in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, classes)

    def features(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))


@pytest.mark.slow
def test_published_resnet_loads_into_six_channels_and_a_new_head():
    from skimage import data

    published = ResNet18(3, 1000).eval()
    changed = nn.ModuleDict({"backbone": ResNet18(6, 10)}).eval()
    source = {"from": "hf://timm/resnet18.a1_in1k"}
    load_init(published, Init.model_validate(source))
    rules = {"into": "backbone", "mismatch": {"backbone.conv1": "pad", "backbone.fc": "skip"}}
    lines = load_init(changed, Init.model_validate(source | rules)).lines
    print("\n".join(lines))
    counts = {line.split()[0]: int(line.split()[1]) for line in lines[1:]}
    assert counts == {"loaded": 120, "renamed": 0, "unexpected": 0, "padded": 1, "skipped": 2, "missing": 0}

    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    cat = ((torch.from_numpy(data.chelsea()) / 255 - mean) / deviation).permute(2, 0, 1)[None]
    with torch.no_grad():
        features = published.features(cat)
        assert published.fc(features).argmax().item() in range(281, 286)  # ImageNet's five domestic cats
        with_noise = torch.cat([cat, torch.randn_like(cat)], dim=1)
        torch.testing.assert_close(changed.backbone.features(with_noise), features, rtol=1e-4, atol=1e-4)
