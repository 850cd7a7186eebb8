//go:build linux

package image

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// The store's folder holds these. A layer or an image is built in tmp, synced
// and renamed into place, and leaves the same way, so what is in place is whole.
const (
	layersDir = "layers" // <diff ID>/{fs,record.json}
	imagesDir = "images" // <config digest>/{fs,record.json}
	runsDir   = "runs"   // <run ID>/{image,upper,work,rootfs}
	tmpDir    = "tmp"
	namesFile = "names.json"
	// spareNamesFile is the names as of the last import, which no registry could give back.
	spareNamesFile = "names.spare.json"

	treeDir      = "fs"
	metadataFile = "record.json"

	// One image takes only some of the node's downloads, so that its stalled registry holds up no other.
	parallelDownloads = 16
)

// Store holds the node's images. Its methods may be called concurrently.
type Store struct {
	dir        string
	log        *slog.Logger
	registries *registry.Client
	puller     *registry.Puller
	maxSize    int64
	threshold  func(capacity Space) Space
	needed     func() []string
	changed    func()

	mountTimeout time.Duration

	downloads     registry.Flights[struct{}]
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

	installing    map[*installation]bool
	importWaiters map[*importWaiter]bool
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

// newStoredImage leaves out repeated layers: overlayfs refuses them, and the upper copy covers all of the lower one.
func newStoredImage(d *registry.Description) *storedImage {
	img := &storedImage{id: d.ID, Config: d.Config, Size: d.Size}
	for _, b := range d.Distinct {
		img.Layers = append(img.Layers, b.DiffID)
	}
	return img
}

// Open loads the store in dir, and removes what an interrupted pull, import or removal left.
// It sets aside what is damaged.
func Open(dir string, options Options, log *slog.Logger) (*Store, error) {
	registries, err := registry.NewClient(options.Registry)
	if err != nil {
		return nil, err
	}
	s := &Store{
		dir: dir, log: log, registries: registries,
		maxSize: options.Registry.SizeLimit(), threshold: options.Threshold,
		needed: options.Needed, changed: options.Changed, mountTimeout: mountTimeout,
		downloads: registry.Flights[struct{}]{WaitsForCleanUp: true}, downloadSlots: make(chan struct{}, parallelDownloads),
		installing: map[*installation]bool{}, layerNeeds: map[blobName]Space{}, oversized: map[blobName]error{},
		importWaiters: map[*importWaiter]bool{},
	}
	s.puller = registry.NewPuller(registries, pullTarget{s}, log)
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
	s.reportChange()
}

func (s *Store) reportChange() {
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

// damagedPrefix starts the names in tmp of what was set aside. A running container may be using it.
const damagedPrefix = "damaged-"

func (s *Store) makeFolders() error {
	for _, folder := range []string{layersDir, imagesDir, runsDir, tmpDir} {
		path := s.path(folder)
		if !isDir(path) && os.Remove(path) == nil {
			s.log.Warn("replacing a damaged part of the image store", "path", path)
		}
		if err := os.MkdirAll(path, 0o700); err != nil {
			return err
		}
	}
	// Layers hold setuid programs and devices, which the host's users must not reach.
	return os.Chmod(s.dir, 0o700)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func (s *Store) loadLayers() error {
	return loadFolder(s, layersDir, func(id string, l *layer, _ time.Time) bool {
		s.layers[id] = l
		return true
	})
}

func (s *Store) loadImages() error {
	return loadFolder(s, imagesDir, func(id string, img *storedImage, used time.Time) bool {
		// Every image has a size, so metadata without one has lost its content.
		if img.Size == 0 || slices.ContainsFunc(img.Layers, func(diffID string) bool { return s.layers[diffID] == nil }) {
			return false
		}
		img.id, img.used = id, used
		s.images[id] = img
		s.hold(img.Layers, 1)
		return true
	})
}

// loadFolder calls keep for each entry of a folder, and sets aside those that are damaged or not kept.
func loadFolder[T any](s *Store, folder string, keep func(id string, metadata *T, modified time.Time) bool) error {
	entries, err := os.ReadDir(s.path(folder))
	for _, entry := range entries {
		dir, metadata := s.path(folder, entry.Name()), new(T)
		info, statErr := entry.Info()
		data, readErr := os.ReadFile(filepath.Join(dir, metadataFile))
		problem := errors.Join(statErr, readErr, json.Unmarshal(data, metadata))
		if problem != nil || !isDir(filepath.Join(dir, treeDir)) || !keep(entry.Name(), metadata, info.ModTime()) {
			s.setAside(dir, problem)
		}
	}
	return err
}

func (s *Store) setAside(path string, problem error) {
	problem = errors.Join(problem, os.Rename(path, s.path(tmpDir, damagedPrefix+rand.Text())))
	s.log.Warn("setting aside a damaged part of the image store; it must be pulled or imported again", "path", path, "error", problem)
}

func (s *Store) loadRuns() error {
	entries, err := os.ReadDir(s.path(runsDir))
	for _, entry := range entries {
		dir := s.path(runsDir, entry.Name())
		if strings.HasPrefix(entry.Name(), probePrefix) {
			s.warnOfLeftover(removeOverlay(dir))
			continue
		}
		id, _ := os.Readlink(filepath.Join(dir, pinLink)) // A run without one has no known image.
		r := newRunMount(s.images[id])
		s.runs[entry.Name()] = r
		if r.image != nil {
			r.image.pins++
		} else if isOverlay(filepath.Join(dir, rootfsDir)) {
			s.log.Warn("a container's image is damaged; the layers now on the node stay until it ends", "path", dir)
			r.orphan = true
			r.held = slices.Collect(maps.Keys(s.layers))
			s.hold(r.held, 1)
			s.orphans++
			// The next agent must not take a fresh copy of the image for the one that is mounted.
			s.warnOfLeftover(os.RemoveAll(filepath.Join(dir, pinLink)))
		}
	}
	return err
}

func (s *Store) removeLeftovers() error {
	_, _, err := s.discardLooseLayers()
	s.warnOfLeftover(err)
	// The folder itself stays, as a full disk might not give it back.
	entries, err := os.ReadDir(s.path(tmpDir))
	for _, entry := range entries {
		if path := s.path(tmpDir, entry.Name()); s.orphans > 0 && strings.HasPrefix(entry.Name(), damagedPrefix) {
			s.damaged = append(s.damaged, path)
		} else {
			s.warnOfLeftover(os.RemoveAll(path))
		}
	}
	return err
}

func (s *Store) warnOfLeftover(err error) {
	if err != nil {
		s.log.Warn("cannot remove a leftover from the image store", "error", err)
	}
}
