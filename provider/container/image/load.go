//go:build linux

package image

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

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
	s.log.Warn("setting aside a damaged part of the image store; its registry will be asked again", "path", path, "error", problem)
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
