//go:build linux

package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distribution/reference"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// An OCI layout has the first of these files, and a Docker archive the second. Many archives are both.
const ociIndexFile, dockerManifestFile = "index.json", "manifest.json"

// The annotations of an OCI layout's index.
const (
	containerdNameKey = "io.containerd.image.name"
	// refNameKey has a whole name or a bare tag.
	refNameKey = "org.opencontainers.image.ref.name"
	// These mark an attestation.
	dockerReferenceKey, containerdSubjectKey = "vnd.docker.reference.type", "io.containerd.manifest.subject"
)

// archiveEntry is an image as an archive lists it.
type archiveEntry struct {
	// label is a name, a bare tag, or empty.
	label string
	// manifests has one for each platform, or an index.
	manifests []ggcrv1.Descriptor
}

func (e archiveEntry) hasName() bool { return strings.ContainsAny(e.label, "/:@") }

// archiveImage is an image in an archive, under one name.
type archiveImage struct {
	*registry.Description
	name registry.Name
}

// images finds the archive's images for this node. rename is as in provider.ImportOptions.
func (a *spool) images(ctx context.Context, rename string, platforms []ggcrv1.Platform) ([]archiveImage, error) {
	entries, err := a.entries(ctx)
	if err != nil {
		return nil, err
	}
	found := make([]*registry.Description, len(entries))
	for i, entry := range entries {
		if found[i], err = a.describe(ctx, entry, platforms); err != nil {
			return nil, fmt.Errorf("image %q: %w", cmp.Or(entry.label, entry.manifests[0].Digest.String()), err)
		}
	}
	several := slices.ContainsFunc(found, func(d *registry.Description) bool { return d.ID != found[0].ID })
	if rename != "" && several && (hasVersion(rename) || slices.ContainsFunc(entries, archiveEntry.hasName)) {
		return nil, fmt.Errorf("the archive holds several images, which cannot all be named %q", rename)
	}

	var images []archiveImage
	for i, entry := range entries {
		names, err := entry.names(rename)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			images = append(images, archiveImage{found[i], name})
		}
	}
	for i, d := range found {
		if !slices.ContainsFunc(images, func(named archiveImage) bool { return named.ID == d.ID }) {
			return nil, errNameless(entries[i], d)
		}
	}
	return images, checkNames(images)
}

func errNameless(entry archiveEntry, d *registry.Description) error {
	if entry.label != "" {
		return fmt.Errorf("the archive gives an image only the tag %q: give it a name with --name", entry.label)
	}
	return fmt.Errorf("the archive gives the image %.12s no name: save it by name, or give it one with --name", d.ID)
}

func checkNames(images []archiveImage) error {
	ids := map[registry.Name]string{}
	for _, named := range images {
		if named.name.Digest != "" && !slices.Contains(named.Digests, named.name.Digest) {
			return fmt.Errorf("the name %q is not that of the archive's image, whose digest is %s", named.name, named.Digests[0])
		}
		if id, taken := ids[named.name]; taken && id != named.ID {
			return fmt.Errorf("several of the archive's images would be named %q", named.name)
		}
		ids[named.name] = named.ID
	}
	return nil
}

// hasVersion reports whether a name has a tag or a digest.
func hasVersion(name string) bool {
	ref, err := reference.ParseNormalizedNamed(name)
	return err == nil && !reference.IsNameOnly(ref)
}

// tagOf returns the tag that a name spells out, even beside a digest.
func tagOf(name string) string {
	ref, _ := reference.ParseNormalizedNamed(name) // A bad name has no tag.
	if tagged, ok := ref.(reference.Tagged); ok {
		return tagged.Tag()
	}
	return ""
}

// names returns none for an image that has no name, and two for a name with a tag and a digest.
func (e archiveEntry) names(rename string) ([]registry.Name, error) {
	text, tag := rename, e.label
	if e.hasName() {
		text, tag = cmp.Or(rename, e.label), tagOf(e.label)
	}
	if text == "" {
		return nil, nil
	}
	if tag != "" && !hasVersion(text) {
		text += ":" + tag
	}
	name, err := registry.ParseName(text)
	if err != nil {
		return nil, err
	}
	if tag := tagOf(text); tag != "" && name.Digest != "" {
		tagged := name
		tagged.Tag = tag
		tagged.Digest = ""
		return []registry.Name{name, tagged}, nil
	}
	return []registry.Name{name}, nil
}

// describe also checks what a pull leaves to the registry: that the image is for this node, and whole.
func (a *spool) describe(ctx context.Context, entry archiveEntry, platforms []ggcrv1.Platform) (*registry.Description, error) {
	chosen, err := registry.Choose(entry.manifests, platforms)
	if err != nil {
		return nil, err
	}
	top, err := a.Manifest(ctx, chosen)
	if err != nil {
		return nil, fmt.Errorf("the image's manifest: %w", err)
	}
	found, err := registry.Describe(ctx, a, top, platforms)
	if errors.Is(err, errLacks) && registry.MediaType(top).IsIndex() {
		// Docker may save the manifests of platforms that it has not pulled.
		return nil, fmt.Errorf("%w; pull and save it for the node's platform, %s", err, platforms[0])
	}
	if err != nil {
		return nil, err
	}
	if !registry.RunsOn(found.Platform, platforms) {
		return nil, fmt.Errorf("the node is %s, and the image is for %s", platforms[0], found.Platform)
	}
	for _, b := range found.Distinct {
		if _, err := a.Open(ctx, b.Descriptor); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// entries prefers the OCI index, which has the images' true digests, unless only Docker's list has their names.
func (a *spool) entries(ctx context.Context) ([]archiveEntry, error) {
	oci, err := a.ociEntries(ctx)
	if err != nil || slices.ContainsFunc(oci, archiveEntry.hasName) {
		return oci, err
	}
	docker, err := a.dockerEntries(ctx)
	switch {
	case len(oci) > 0 && !slices.ContainsFunc(docker, archiveEntry.hasName):
		return oci, nil
	case err == nil && len(docker) == 0:
		return nil, fmt.Errorf("the archive lists no image in an %s or a %s at its top: it is cut short, or is neither a `docker save` nor an OCI archive", ociIndexFile, dockerManifestFile)
	}
	return docker, err
}

// readList decodes one of the archive's two lists, and leaves it empty if it is absent.
func readList[T any](ctx context.Context, a *spool, name string, list *T) error {
	d, found := a.stat(name)
	if !found {
		return nil
	}
	data, err := registry.ReadSmall(ctx, a, d)
	if err == nil {
		err = json.Unmarshal(data, list)
	}
	if err != nil {
		return fmt.Errorf("the archive's %s: %w", name, err)
	}
	return nil
}

func (a *spool) ociEntries(ctx context.Context) ([]archiveEntry, error) {
	var index ggcrv1.IndexManifest
	if err := readList(ctx, a, ociIndexFile, &index); err != nil {
		return nil, err
	}
	var entries []archiveEntry
	for _, d := range slices.DeleteFunc(index.Manifests, isAttestation) {
		label := cmp.Or(d.Annotations[containerdNameKey], d.Annotations[refNameKey])
		// Manifests that share a label and differ in their platforms are one image.
		i := slices.IndexFunc(entries, func(e archiveEntry) bool {
			return e.label == label && d.Platform != nil && !slices.ContainsFunc(e.manifests, func(other ggcrv1.Descriptor) bool {
				return other.Platform == nil || other.Platform.Equals(*d.Platform)
			})
		})
		if i < 0 {
			i = len(entries)
			entries = append(entries, archiveEntry{label: label})
		}
		entries[i].manifests = append(entries[i].manifests, d)
	}
	return entries, nil
}

func isAttestation(d ggcrv1.Descriptor) bool {
	isArtifact := d.ArtifactType != "" && !types.MediaType(d.ArtifactType).IsConfig()
	return isArtifact || d.Platform != nil && d.Platform.OS == "unknown" ||
		d.Annotations[dockerReferenceKey] != "" || d.Annotations[containerdSubjectKey] != ""
}

// dockerImage is an item of a Docker archive's list. Config and Layers name files.
type dockerImage struct {
	Config           string
	RepoTags, Layers []string
}

func (a *spool) dockerEntries(ctx context.Context) ([]archiveEntry, error) {
	var list []dockerImage
	if err := readList(ctx, a, dockerManifestFile, &list); err != nil {
		return nil, err
	}
	var entries []archiveEntry
	for _, img := range list {
		d, err := a.addManifest(img)
		if err != nil {
			return nil, err
		}
		if len(img.RepoTags) == 0 {
			img.RepoTags = []string{""}
		}
		for _, name := range img.RepoTags {
			entries = append(entries, archiveEntry{name, []ggcrv1.Descriptor{d}})
		}
	}
	return entries, nil
}

// addManifest makes up the manifest that a Docker archive lacks. Its digest is not the registry's.
func (a *spool) addManifest(img dockerImage) (ggcrv1.Descriptor, error) {
	if img.Config == "" {
		return ggcrv1.Descriptor{}, errors.New("the archive's " + dockerManifestFile + " is not that of `docker save`: it names no config")
	}
	var parts []ggcrv1.Descriptor
	for _, name := range append([]string{img.Config}, img.Layers...) {
		d, found := a.stat(name)
		if !found {
			return d, lacking(fmt.Sprintf("the file %q", name))
		}
		d.MediaType = types.DockerUncompressedLayer
		parts = append(parts, d)
	}
	parts[0].MediaType = types.DockerConfigJSON
	data, err := json.Marshal(ggcrv1.Manifest{SchemaVersion: 2, MediaType: types.DockerManifestSchema2, Config: parts[0], Layers: parts[1:]})
	if err != nil {
		return ggcrv1.Descriptor{}, err
	}
	d := ggcrv1.Descriptor{MediaType: types.DockerManifestSchema2, Size: int64(len(data))}
	d.Digest, err = a.add(bytes.NewReader(data), d.Size, func(Space) error { return nil })
	return d, err
}
