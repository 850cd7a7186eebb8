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

	"golang.org/x/sys/unix"
)

// damagedPrefix starts the names in tmp of what was set aside. A running container may be using it.
const damagedPrefix = "damaged-"

func (s *Store) makeFolders() error {
	for _, folder := range []string{layersDir, imagesDir, runsDir, tmpDir} {
		path := s.path(folder)
		if !isDir(path) && os.Remove(path) == nil {
			s.log.Warn("Replacing a damaged part of the image store", "path", path)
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
	return loadRecords(s, layersDir, func(id string, l *layer, _ time.Time) bool {
		s.layers[id] = l
		return true
	})
}

func (s *Store) loadImages() error {
	return loadRecords(s, imagesDir, func(id string, img *storedImage, used time.Time) bool {
		// Every image has a size, so a record without one has lost its content.
		if img.Size == 0 || slices.ContainsFunc(img.Layers, func(diffID string) bool { return s.layers[diffID] == nil }) {
			return false
		}
		img.id, img.used = id, used
		s.images[id] = img
		s.hold(img.Layers, 1)
		return true
	})
}

// loadRecords offers each entry of a folder to keep, and sets aside the damaged and the refused.
func loadRecords[T any](s *Store, folder string, keep func(id string, record *T, modified time.Time) bool) error {
	entries, err := os.ReadDir(s.path(folder))
	for _, entry := range entries {
		dir, record := s.path(folder, entry.Name()), new(T)
		info, statErr := entry.Info()
		data, readErr := os.ReadFile(filepath.Join(dir, recordFile))
		fault := errors.Join(statErr, readErr, json.Unmarshal(data, record))
		if fault != nil || !isDir(filepath.Join(dir, treeDir)) || !keep(entry.Name(), record, info.ModTime()) {
			s.setAside(dir, fault)
		}
	}
	return err
}

func (s *Store) setAside(path string, fault error) {
	fault = errors.Join(fault, os.Rename(path, s.path(tmpDir, damagedPrefix+rand.Text())))
	s.log.Warn("Setting aside a damaged part of the image store; its registry will be asked again", "path", path, "err", fault)
}

func (s *Store) loadRuns() error {
	entries, err := os.ReadDir(s.path(runsDir))
	for _, entry := range entries {
		dir := s.path(runsDir, entry.Name())
		if strings.HasPrefix(entry.Name(), probePrefix) {
			s.warnOfLeftover(removeOverlay(dir))
			continue
		}
		id, _ := os.Readlink(filepath.Join(dir, pinLink)) // a run without one has no known image
		r := newRun(s.images[id])
		s.runs[entry.Name()] = r
		if r.image != nil {
			r.image.pins++
		} else if isOverlay(filepath.Join(dir, rootfsDir)) {
			s.log.Warn("A container's image is damaged; the layers now on the node stay until it ends", "path", dir)
			r.orphan, r.held = true, slices.Collect(maps.Keys(s.layers))
			s.hold(r.held, 1)
			s.orphans++
			// The next agent must not take a fresh copy of the image for the one that is mounted.
			s.warnOfLeftover(os.RemoveAll(filepath.Join(dir, pinLink)))
		}
	}
	return err
}

func isOverlay(path string) bool {
	var mounted unix.Statfs_t
	return unix.Statfs(path, &mounted) == nil && mounted.Type == unix.OVERLAYFS_SUPER_MAGIC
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
		s.log.Warn("Cannot remove a leftover from the image store", "err", err)
	}
}
