//go:build linux

package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	ggcrname "github.com/google/go-containerregistry/pkg/name"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const (
	// maxLayers is what one page of mount options is sure to hold. Docker builds at most 127.
	maxLayers      = 160
	maxConfigBytes = 8 << 20
	maxIndexDepth  = 4
)

// repository is one source, opened with one credential.
type repository struct {
	puller *remote.Puller
	name   ggcrname.Repository
}

// blob is a layer as the registry has it.
type blob struct {
	ggcrv1.Descriptor
	diffID string
}

func (r *repository) reference(name imageName) ggcrname.Reference {
	if name.digest != "" {
		return r.name.Digest(name.digest)
	}
	return r.name.Tag(name.tag)
}

// open returns a blob, whose last read fails unless its digest is right.
func (r *repository) open(ctx context.Context, d ggcrv1.Descriptor) (io.ReadCloser, error) {
	layer, err := r.puller.Layer(ctx, r.name.Digest(d.Digest.String()))
	if err != nil {
		return nil, err
	}
	body, err := layer.Compressed()
	if err != nil {
		return nil, err
	}
	return &sizedBlob{body, d.Size}, nil
}

// sizedBlob stops a blob that runs past the size in the manifest.
type sizedBlob struct {
	io.ReadCloser
	left int64
}

func (b *sizedBlob) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.left -= int64(n); b.left < 0 {
		return 0, errors.New("the blob is larger than the manifest says")
	}
	return n, err
}

// describe follows a manifest or an index to the image for this node.
func (r *repository) describe(ctx context.Context, top *remote.Descriptor, platforms []ggcrv1.Platform) (*storedImage, []blob, error) {
	manifest, err := r.manifest(ctx, top, platforms)
	if err != nil {
		return nil, nil, err
	}
	config, err := r.config(ctx, manifest.Config)
	if err != nil {
		return nil, nil, fmt.Errorf("the image's config: %w", err)
	}
	if config.OS != "" && config.OS != "linux" {
		return nil, nil, fmt.Errorf("the image is for %s, not linux", config.OS)
	}
	if len(config.RootFS.DiffIDs) != len(manifest.Layers) {
		return nil, nil, fmt.Errorf("the manifest has %d layers, but the config has %d", len(manifest.Layers), len(config.RootFS.DiffIDs))
	}
	img := &storedImage{id: manifest.Config.Digest.Hex, Config: config.Config, Size: top.Size + manifest.Config.Size}
	var blobs []blob
	for i, diffID := range slices.Backward(config.RootFS.DiffIDs) {
		if diffID.Algorithm != "sha256" {
			return nil, nil, fmt.Errorf("the diff ID %q is not a SHA-256 digest", diffID)
		}
		// overlayfs refuses a layer twice, and the upper copy covers all of the lower one.
		if slices.Contains(img.Layers, diffID.Hex) {
			continue
		}
		if img.Layers = append(img.Layers, diffID.Hex); len(img.Layers) > maxLayers {
			return nil, nil, fmt.Errorf("the image has more than %d layers", maxLayers)
		}
		img.Size += manifest.Layers[i].Size
		blobs = append(blobs, blob{manifest.Layers[i], diffID.Hex})
	}
	return img, blobs, nil
}

func (r *repository) manifest(ctx context.Context, d *remote.Descriptor, platforms []ggcrv1.Platform) (*ggcrv1.Manifest, error) {
	for depth := 0; d.MediaType.IsIndex(); depth++ {
		if depth == maxIndexDepth {
			return nil, fmt.Errorf("indexes are nested more than %d deep", maxIndexDepth)
		}
		index, err := ggcrv1.ParseIndexManifest(bytes.NewReader(d.Manifest))
		if err != nil {
			return nil, fmt.Errorf("the image's index: %w", err)
		}
		chosen, err := choose(index.Manifests, platforms)
		if err != nil {
			return nil, err
		}
		if d, err = r.puller.Get(ctx, r.name.Digest(chosen.Digest.String())); err != nil {
			return nil, err
		}
	}
	if d.MediaType.IsSchema1() {
		return nil, errors.New("the image has Docker's obsolete schema 1: push it again with a current tool")
	}
	manifest, err := ggcrv1.ParseManifest(bytes.NewReader(d.Manifest))
	if err != nil {
		return nil, fmt.Errorf("the image's manifest: %w", err)
	}
	// Some old registries call a config a plain stream of bytes.
	if kind := manifest.Config.MediaType; !kind.IsConfig() && kind != "application/octet-stream" {
		return nil, fmt.Errorf("not a container image: its config has the media type %q", kind)
	}
	return manifest, nil
}

func (r *repository) config(ctx context.Context, d ggcrv1.Descriptor) (*ggcrv1.ConfigFile, error) {
	if d.Size > maxConfigBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxConfigBytes)
	}
	body, err := r.open(ctx, d)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, err
	}
	return ggcrv1.ParseConfigFile(bytes.NewReader(data))
}
