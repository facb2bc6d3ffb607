from support.samples import write_files

from kindof.networks.backbones.pretrained import compute_directory_revision


def test_revision_of_a_local_backbone_depends_on_pickled_weights(tmp_path):
    revisions = {
        compute_directory_revision(write_files(tmp_path, {"pytorch_model.bin": weights})) for weights in "aab"
    }
    assert len(revisions) == 2
