//go:build linux

package image

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"
)

// The store's folder holds these. A layer or an image is built in tmp, synced
// and renamed into place, and leaves the same way, so what is in place is whole.
const (
	layersDir = "layers" // <diff ID>/{fs,record.json}
	imagesDir = "images" // <config digest>/{fs,record.json}
	runsDir   = "runs"   // <run ID>/{image,upper,work,rootfs}
	tmpDir    = "tmp"
	namesFile = "names.json"

	treeDir      = "fs"
	metadataFile = "record.json"

	// One image takes only some of the node's downloads, so that its stalled registry holds up no other.
	parallelLayers    = 4
	parallelDownloads = 16
)

// Store holds the node's images. Its methods may be called concurrently.
type Store struct {
	dir        string
	log        *slog.Logger
	registries *registries
	maxSize    int64
	threshold  func(capacity Space) Space
	needed     func() []string
	changed    func()

	mountTimeout time.Duration

	pulls         flights[pullResult]
	downloads     flights[struct{}]
	downloadSlots chan struct{}

	// volatile is nil until overlays have been tried.
	volatile atomic.Pointer[bool]
	// deletions counts those of layers and images that are under way.
	deletions atomic.Int32

	saving sync.Mutex // taken before mu

	mu      sync.Mutex
	layers  map[string]*layer
	holds   map[string]int // by diff ID: the images and pulls that need a layer
	images  map[string]*storedImage
	runs    map[string]*runMount
	catalog catalog

	installing map[*installation]bool
	// layerNeeds holds the least space that each layer needs, for the images that did not fit.
	layerNeeds map[blobName]Space
	// oversized holds, by their configs, the errors of images that unpack to more than maxSize.
	oversized map[blobName]error
	// orphans counts the mounted runs whose image is unknown. While there are any, what is damaged stays.
	orphans int
	damaged []string
}

// layer is the saved metadata of an unpacked layer.
type layer struct {
	// Bytes is the disk space that it takes.
	Bytes int64
	// Implied lists the folders that its archive fills but does not describe.
	Implied []string
}

// storedImage is an image on the disk. Its exported fields are its saved metadata.
type storedImage struct {
	// Layers are distinct diff IDs, topmost first.
	Layers []string
	// Size is what a pull of it transfers.
	Size   int64
	Config ggcrv1.Config

	id   string
	pins int
	used time.Time
}

// Open loads the store in dir, and removes what an interrupted pull or removal left.
// It sets aside what is damaged.
func Open(dir string, options Options, log *slog.Logger) (*Store, error) {
	registries, err := newRegistries(options)
	if err != nil {
		return nil, err
	}
	s := &Store{
		dir: dir, log: log, registries: registries,
		maxSize: cmp.Or(int64(options.MaxSize), math.MaxInt64), threshold: options.Threshold,
		needed: options.Needed, changed: options.Changed, mountTimeout: mountTimeout,
		downloads: flights[struct{}]{waitsForCleanUp: true}, downloadSlots: make(chan struct{}, parallelDownloads),
		installing: map[*installation]bool{}, layerNeeds: map[blobName]Space{}, oversized: map[blobName]error{},
	}
	s.forgetAll()
	for _, step := range []func() error{s.makeFolders, s.loadLayers, s.loadImages, s.loadRuns, s.loadCatalog, s.removeLeftovers, s.probeUnlessFull} {
		if err := step(); err != nil {
			return nil, fmt.Errorf("opening the image store: %w", err)
		}
	}
	return s, nil
}

// Reset removes every run and image, and the store's folder. Nothing else may be using the store.
func (s *Store) Reset() error {
	if err := s.UnmountAll(""); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetAll()
	// Renamed first, so that an interruption leaves no half of a layer in place.
	for _, folder := range []string{imagesDir, layersDir} {
		if _, err := s.discard(s.path(folder)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return os.RemoveAll(s.dir)
}

// catalogChanged saves a change to the images or their names, and reports it.
func (s *Store) catalogChanged() {
	s.saveCatalog()
	if s.changed != nil {
		s.changed()
	}
}

func (s *Store) forgetAll() {
	s.layers, s.holds = map[string]*layer{}, map[string]int{}
	s.images, s.runs = map[string]*storedImage{}, map[string]*runMount{}
	s.catalog = newCatalog()
}

func (s *Store) path(parts ...string) string {
	return filepath.Join(s.dir, filepath.Join(parts...))
}

// hold changes how many need each of the layers. The caller holds mu.
func (s *Store) hold(diffIDs []string, change int) {
	for _, id := range diffIDs {
		if s.holds[id] += change; s.holds[id] == 0 {
			delete(s.holds, id)
		}
	}
}

// discard takes dir out of place at once, and returns where it now waits for removal.
func (s *Store) discard(dir string) (string, error) {
	trash := s.path(tmpDir, rand.Text())
	return trash, os.Rename(dir, trash)
}

// stage makes a folder in which to build a layer or an image.
func (s *Store) stage() (string, error) {
	dir := s.path(tmpDir, rand.Text())
	if err := os.MkdirAll(filepath.Join(dir, treeDir), 0o755); err != nil {
		return "", errors.Join(err, os.RemoveAll(dir))
	}
	return dir, nil
}

// commitStaged adds the metadata to a staged folder and makes all of it durable.
func commitStaged[T any](dir string, metadata *T) error {
	data, err := json.Marshal(metadata)
	if err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(dir, metadataFile))
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(data); err != nil {
		return err
	}
	// One call, where a layer's files would take thousands.
	return os.NewSyscallError("syncfs", unix.Syncfs(int(file.Fd())))
}
