package provider

import (
	"context"
	"errors"
	"io"
)

// ImageStore is a provider that keeps container images on the host, and lets the operator
// manage them. Its methods need no API server, and may overlap with any other call.
// Its kind declares [Capabilities.Images].
type ImageStore interface {
	// Images returns the images, sorted by their first names. It is prompt.
	Images(ctx context.Context) ([]Image, error)
	// ImportImages reads a `docker save` or OCI archive, which may be compressed, and returns
	// the images that it held, with only the names that it gave them and no Pods.
	// Any pod may use them, and only RemoveImage removes them.
	// After an error none of them is imported. It may then leave a Read pending, which the caller ends.
	ImportImages(ctx context.Context, archive io.Reader, options ImportOptions) ([]Image, error)
	// RemoveImage takes a name as a pod would give it, or an ID or the start of one. A tag is only
	// taken off an image that has other tags. It returns the names and the ID that are gone.
	RemoveImage(ctx context.Context, nameOrID string) (RemovedImage, error)
}

// The errors of an [ImageStore] wrap these where the request is at fault.
var (
	ErrImageNotFound = errors.New("no such image")
	ErrImageInUse    = errors.New("the image is in use")
)

// Image is a container image on the host.
type Image struct {
	// ID is the digest of the image's config, as sha256:<hex>.
	ID string `json:"id"`
	// RepoTags are its names as repository:tag, and RepoDigests those as repository@digest.
	// Both are sorted and spelt in full, and either may be empty.
	RepoTags    []string `json:"repoTags"`
	RepoDigests []string `json:"repoDigests"`
	// SizeBytes is the size of its blobs as they were pulled or imported.
	SizeBytes int64 `json:"sizeBytes"`
	// Imported images are never collected.
	Imported bool `json:"imported"`
	// Pods are those that use it, as namespace/name, sorted.
	Pods []string `json:"pods"`
}

// RemovedImage says what [ImageStore.RemoveImage] did.
type RemovedImage struct {
	// Names no longer lead to an image.
	Names []string `json:"names"`
	// ID is empty if the image stays under another tag.
	ID string `json:"id,omitempty"`
	// FreedBytes is the disk space of the layers that no other image needed.
	FreedBytes int64 `json:"freedBytes"`
}

// ImportOptions are those of [ImageStore.ImportImages].
type ImportOptions struct {
	// Name, if set, names the archive's only image, in place of the archive's names for it.
	// If it has no tag, it takes the archive's tags, or else latest. It can then also name
	// several images, if the archive gives them nothing but tags.
	Name string
	// Progress may be nil. Its calls do not overlap, come a few times a second at most within
	// a stage, and end before ImportImages returns. The import waits for each.
	Progress func(ImportProgress)
}

// ImportStage is a part of an import.
type ImportStage string

// An import reads the whole archive, and then unpacks each of its images.
const (
	ImportReading   ImportStage = "Reading"
	ImportUnpacking ImportStage = "Unpacking"
)

// ImportProgress says how far an import has come.
type ImportProgress struct {
	Stage ImportStage `json:"stage"`
	// Image names the image that is being unpacked.
	Image string `json:"image,omitempty"`
	// Bytes counts what has been read of the archive as it was given, or of the image's layers.
	Bytes int64 `json:"bytes"`
	// TotalBytes is zero while reading, since a stream does not tell its length.
	TotalBytes int64 `json:"totalBytes,omitempty"`
}
