package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	ggcrname "github.com/google/go-containerregistry/pkg/name"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	// MaxLayers is what one page of mount options is sure to hold. Docker builds at most 127.
	MaxLayers     = 160
	maxIndexDepth = 4
)

// Source is where an image's parts come from: a registry's repository, or an archive.
type Source interface {
	// Has reports whether a manifest that an index lists is there to be had.
	Has(d ggcrv1.Descriptor) bool
	Manifest(ctx context.Context, d ggcrv1.Descriptor) (*remote.Descriptor, error)
	// Open returns a blob that does not end well unless its digest is right. Cancelling ctx closes it.
	Open(ctx context.Context, d ggcrv1.Descriptor) (io.Reader, error)
}

// Blob is a layer as its source has it.
type Blob struct {
	ggcrv1.Descriptor
	// DiffID is the SHA-256 of its plain archive, in hexadecimal.
	DiffID string
}

func (r *repository) reference(name Name) ggcrname.Reference {
	if name.Digest != "" {
		return r.name.Digest(name.Digest)
	}
	return r.name.Tag(name.Tag)
}

func (*repository) Has(ggcrv1.Descriptor) bool { return true }

func (r *repository) Manifest(ctx context.Context, d ggcrv1.Descriptor) (*remote.Descriptor, error) {
	return r.puller.Get(ctx, r.name.Digest(d.Digest.String()))
}

// Description is what an image's manifest and config say.
type Description struct {
	// ID is the digest of the config, in hexadecimal.
	ID string
	// Config has the fields that say how to run the image.
	Config ggcrv1.Config
	// Size is what a pull of it transfers.
	Size int64
	// Layers are as the manifest lists them: lowest first, and perhaps repeated.
	Layers []Blob
	// Distinct has the topmost copy of each layer, topmost first.
	Distinct []Blob
	// Digests are those of the indexes that led to the manifest, and then its own.
	Digests  []string
	Platform ggcrv1.Platform
}

// Describe follows a manifest or an index to the image for this node.
func Describe(ctx context.Context, from Source, top *remote.Descriptor, platforms []ggcrv1.Platform) (*Description, error) {
	manifest, digests, err := findManifest(ctx, from, top, platforms)
	if err != nil {
		return nil, err
	}
	config, err := readConfig(ctx, from, manifest.Config)
	if err != nil {
		return nil, fmt.Errorf("the image's config: %w", err)
	}
	if normalizeOS(config.OS) != "linux" {
		return nil, fmt.Errorf("the image is for %s, not linux", config.OS)
	}
	if len(config.RootFS.DiffIDs) != len(manifest.Layers) {
		return nil, fmt.Errorf("the manifest has %d layers, but the config has %d", len(manifest.Layers), len(config.RootFS.DiffIDs))
	}
	found := &Description{
		ID: manifest.Config.Digest.Hex, Config: config.runConfig(), Size: top.Size + manifest.Config.Size, Digests: digests,
		Platform: normalize(ggcrv1.Platform{OS: config.OS, Architecture: config.Architecture, Variant: config.Variant}),
	}
	for i, diffID := range config.RootFS.DiffIDs {
		if diffID.Algorithm != "sha256" {
			return nil, fmt.Errorf("the diff ID %q is not a SHA-256 digest", diffID)
		}
		found.Layers = append(found.Layers, Blob{manifest.Layers[i], diffID.Hex})
	}
	for _, b := range slices.Backward(found.Layers) {
		if slices.ContainsFunc(found.Distinct, func(upper Blob) bool { return upper.DiffID == b.DiffID }) {
			continue
		}
		if len(found.Distinct) == MaxLayers {
			return nil, fmt.Errorf("the image has more than %d layers", MaxLayers)
		}
		found.Distinct = append(found.Distinct, b)
		found.Size += b.Size
	}
	return found, nil
}

// MediaType drops the parameters, such as a charset, that some servers add.
func MediaType(d *remote.Descriptor) types.MediaType {
	kind, _, _ := strings.Cut(string(d.MediaType), ";")
	return types.MediaType(strings.TrimSpace(kind))
}

// findManifest also returns the digests on the way to it.
func findManifest(ctx context.Context, from Source, d *remote.Descriptor, platforms []ggcrv1.Platform) (*ggcrv1.Manifest, []string, error) {
	digests := []string{d.Digest.String()}
	for depth := 0; MediaType(d).IsIndex(); depth++ {
		if depth == maxIndexDepth {
			return nil, nil, fmt.Errorf("indexes are nested more than %d deep", maxIndexDepth)
		}
		index, err := ggcrv1.ParseIndexManifest(bytes.NewReader(d.Manifest))
		if err != nil {
			return nil, nil, fmt.Errorf("the image's index: %w", err)
		}
		chosen, err := Choose(slices.DeleteFunc(index.Manifests, func(entry ggcrv1.Descriptor) bool { return !from.Has(entry) }), platforms)
		if err != nil {
			return nil, nil, err
		}
		if d, err = from.Manifest(ctx, chosen); err != nil {
			return nil, nil, err
		}
		digests = append(digests, chosen.Digest.String())
	}
	if MediaType(d).IsSchema1() {
		return nil, nil, errors.New("the image has Docker's obsolete schema 1: push it again with a current tool")
	}
	manifest, err := ggcrv1.ParseManifest(bytes.NewReader(d.Manifest))
	if err != nil {
		return nil, nil, fmt.Errorf("the image's manifest: %w", err)
	}
	// Some old registries call a config a plain stream of bytes.
	if kind := manifest.Config.MediaType; !kind.IsConfig() && kind != "application/octet-stream" {
		return nil, nil, fmt.Errorf("not a container image: its config has the media type %q", kind)
	}
	return manifest, digests, nil
}

const maxConfigBytes = 8 << 20

// configFile has only the fields that we use, so that the others may hold anything.
type configFile struct {
	OS, Architecture, Variant string

	RootFS struct {
		DiffIDs []ggcrv1.Hash `json:"diff_ids"`
	}
	Config struct {
		User, WorkingDir, StopSignal string
		Env                          []string
		Entrypoint, Cmd              stringOrList
		Volumes                      map[string]json.RawMessage
	}
}

// stringOrList is a list, or a single one as old Docker versions wrote it.
type stringOrList []string

func (a *stringOrList) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	return json.Unmarshal(data, (*[]string)(a))
}

func (f *configFile) runConfig() ggcrv1.Config {
	c := f.Config
	volumes := map[string]struct{}{}
	for path := range c.Volumes {
		volumes[path] = struct{}{}
	}
	return ggcrv1.Config{
		User: c.User, WorkingDir: c.WorkingDir, StopSignal: c.StopSignal,
		Env: c.Env, Entrypoint: c.Entrypoint, Cmd: c.Cmd, Volumes: volumes,
	}
}

func readConfig(ctx context.Context, from Source, d ggcrv1.Descriptor) (*configFile, error) {
	data, err := ReadSmall(ctx, from, d)
	if err != nil {
		return nil, err
	}
	var config configFile
	return &config, json.NewDecoder(bytes.NewReader(data)).Decode(&config)
}

// ReadSmall reads a config or a manifest into memory.
func ReadSmall(ctx context.Context, from Source, d ggcrv1.Descriptor) ([]byte, error) {
	if d.Size > maxConfigBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxConfigBytes)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := from.Open(ctx, d)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(body)
}
