//go:build linux

package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	ggcrname "github.com/google/go-containerregistry/pkg/name"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"
)

const (
	// maxLayers is what one page of mount options is sure to hold. Docker builds at most 127.
	maxLayers     = 160
	maxIndexDepth = 4
)

// source is where an image's parts come from: a registry's repository, or an archive.
type source interface {
	// has reports whether a manifest that an index lists is there to be had.
	has(d ggcrv1.Descriptor) bool
	manifest(ctx context.Context, d ggcrv1.Descriptor) (*remote.Descriptor, error)
	// open returns a blob that does not end well unless its digest is right. Cancelling ctx closes it.
	open(ctx context.Context, d ggcrv1.Descriptor) (io.Reader, error)
}

// blob is a layer as its source has it.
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

func (*repository) has(ggcrv1.Descriptor) bool { return true }

func (r *repository) manifest(ctx context.Context, d ggcrv1.Descriptor) (*remote.Descriptor, error) {
	return r.puller.Get(ctx, r.name.Digest(d.Digest.String()))
}

// description is what an image's manifest and config say.
type description struct {
	image *storedImage
	blobs []blob
	// digests are those of the indexes that led to the manifest, and then its own.
	digests  []string
	platform ggcrv1.Platform
}

// describe follows a manifest or an index to the image for this node.
func describe(ctx context.Context, from source, top *remote.Descriptor, platforms []ggcrv1.Platform) (*description, error) {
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
	img := &storedImage{id: manifest.Config.Digest.Hex, Config: config.runConfig(), Size: top.Size + manifest.Config.Size}
	var blobs []blob
	for i, diffID := range slices.Backward(config.RootFS.DiffIDs) {
		if diffID.Algorithm != "sha256" {
			return nil, fmt.Errorf("the diff ID %q is not a SHA-256 digest", diffID)
		}
		// overlayfs refuses a layer twice, and the upper copy covers all of the lower one.
		if slices.Contains(img.Layers, diffID.Hex) {
			continue
		}
		img.Layers = append(img.Layers, diffID.Hex)
		if len(img.Layers) > maxLayers {
			return nil, fmt.Errorf("the image has more than %d layers", maxLayers)
		}
		img.Size += manifest.Layers[i].Size
		blobs = append(blobs, blob{manifest.Layers[i], diffID.Hex})
	}
	platform := ggcrv1.Platform{OS: config.OS, Architecture: config.Architecture, Variant: config.Variant}
	return &description{image: img, blobs: blobs, digests: digests, platform: normalize(platform)}, nil
}

// mediaType drops the parameters, such as a charset, that some servers add.
func mediaType(d *remote.Descriptor) types.MediaType {
	kind, _, _ := strings.Cut(string(d.MediaType), ";")
	return types.MediaType(strings.TrimSpace(kind))
}

// findManifest also returns the digests on the way to it.
func findManifest(ctx context.Context, from source, d *remote.Descriptor, platforms []ggcrv1.Platform) (*ggcrv1.Manifest, []string, error) {
	digests := []string{d.Digest.String()}
	for depth := 0; mediaType(d).IsIndex(); depth++ {
		if depth == maxIndexDepth {
			return nil, nil, fmt.Errorf("indexes are nested more than %d deep", maxIndexDepth)
		}
		index, err := ggcrv1.ParseIndexManifest(bytes.NewReader(d.Manifest))
		if err != nil {
			return nil, nil, fmt.Errorf("the image's index: %w", err)
		}
		chosen, err := choose(slices.DeleteFunc(index.Manifests, func(entry ggcrv1.Descriptor) bool { return !from.has(entry) }), platforms)
		if err != nil {
			return nil, nil, err
		}
		if d, err = from.manifest(ctx, chosen); err != nil {
			return nil, nil, err
		}
		digests = append(digests, chosen.Digest.String())
	}
	if mediaType(d).IsSchema1() {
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

func readConfig(ctx context.Context, from source, d ggcrv1.Descriptor) (*configFile, error) {
	data, err := readSmall(ctx, from, d)
	if err != nil {
		return nil, err
	}
	var config configFile
	return &config, json.NewDecoder(bytes.NewReader(data)).Decode(&config)
}

// readSmall reads a config or a manifest into memory.
func readSmall(ctx context.Context, from source, d ggcrv1.Descriptor) ([]byte, error) {
	if d.Size > maxConfigBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxConfigBytes)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := from.open(ctx, d)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(body)
}

func hostPlatforms() []ggcrv1.Platform {
	var host unix.Utsname
	_ = unix.Uname(&host) // fails only on a bad pointer
	return platformsFor(runtime.GOARCH, unix.ByteSliceToString(host.Machine[:]))
}

// platformsFor lists what a machine runs, best first.
func platformsFor(arch, machine string) []ggcrv1.Platform {
	linux := func(arch, variant string) ggcrv1.Platform {
		return ggcrv1.Platform{OS: "linux", Architecture: arch, Variant: variant}
	}
	arm := []ggcrv1.Platform{linux("arm", "v8"), linux("arm", "v7"), linux("arm", "v6"), linux("arm", "v5")}
	switch arch {
	case "amd64":
		return []ggcrv1.Platform{linux(arch, ""), linux("386", "")}
	case "arm64":
		return append([]ggcrv1.Platform{linux(arch, "")}, arm...)
	case "arm":
		return arm[max(0, slices.IndexFunc(arm, func(p ggcrv1.Platform) bool { return strings.HasPrefix(machine, "arm"+p.Variant) })):]
	default:
		return []ggcrv1.Platform{linux(arch, "")}
	}
}

func normalizeOS(name string) string { return cmp.Or(strings.ToLower(name), "linux") }

// normalize spells a platform as platformsFor does. It knows the other names that containerd knows.
func normalize(p ggcrv1.Platform) ggcrv1.Platform {
	arch, variant := strings.ToLower(p.Architecture), strings.TrimPrefix(strings.ToLower(p.Variant), "v")
	switch arch {
	case "x86_64", "x86-64":
		arch = "amd64"
	case "aarch64":
		arch = "arm64"
	case "i386":
		arch, variant = "386", ""
	case "armhf":
		arch, variant = "arm", "7"
	case "armel":
		arch, variant = "arm", "6"
	}
	switch arch + "/" + variant {
	case "amd64/1", "arm64/8", "arm64/8.0":
		variant = ""
	case "arm/":
		variant = "7"
	}
	if variant != "" {
		variant = "v" + variant
	}
	return ggcrv1.Platform{OS: normalizeOS(p.OS), Architecture: arch, Variant: variant}
}

// runsOn reports whether a machine runs an image whose config names this platform, or none.
// Only 32-bit Arm's variants count, since platformsFor knows no others.
func runsOn(p ggcrv1.Platform, platforms []ggcrv1.Platform) bool {
	return p.Architecture == "" || slices.ContainsFunc(platforms, func(own ggcrv1.Platform) bool {
		return own.Architecture == p.Architecture && (own.Variant == "" || own.Variant == p.Variant)
	})
}

// choose picks from an index the entry for the best platform, or else one that names none.
func choose(entries []ggcrv1.Descriptor, platforms []ggcrv1.Platform) (ggcrv1.Descriptor, error) {
	for _, want := range platforms {
		for _, entry := range entries {
			if entry.Platform != nil && normalize(*entry.Platform).Equals(want) {
				return entry, nil
			}
		}
	}
	var offered []string
	for _, entry := range entries {
		if p := entry.Platform; p == nil || p.Architecture == "" && normalizeOS(p.OS) == "linux" {
			return entry, nil
		}
		if entry.Platform.OS != "unknown" { // an attestation
			offered = append(offered, entry.Platform.String())
		}
	}
	return ggcrv1.Descriptor{}, fmt.Errorf("no match for platform in manifest: the node is %s, and the image is for %v", platforms[0], offered)
}
