//go:build linux

package image

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// layerTree is an unpacked layer.
type layerTree struct {
	path    string
	implied []string // sorted
}

// trees returns the layers that show in an image, topmost first. The caller has a hold on them.
func (s *Store) trees(img *storedImage) []layerTree {
	s.mu.Lock()
	trees := make([]layerTree, len(img.Layers))
	for i, id := range img.Layers {
		trees[i] = layerTree{s.path(layersDir, id, treeDir), s.layers[id].Implied}
	}
	s.mu.Unlock()
	// overlayfs ignores the mark on a layer's root.
	if i := slices.IndexFunc(trees, func(t layerTree) bool { return isOpaque(t.path) }); i >= 0 {
		return trees[:i+1]
	}
	return trees
}

// restoreParents builds an image's own top layer. overlayfs shows a folder as
// the topmost layer has it, so one that an archive only implies would mask the
// real owner and mode below (a /tmp of 0755). Layers are shared between images
// and cannot be corrected, so the top layer repeats such folders as they should be.
func restoreParents(top string, trees []layerTree) error {
	wanted := map[string]bool{}
	for _, tree := range trees {
		for _, dir := range tree.implied {
			for ; dir != "."; dir = filepath.Dir(dir) {
				wanted[dir] = true
			}
		}
	}
	merged := map[string][]layerTree{".": trees}
	originals := map[string]string{}
	for _, dir := range slices.Sorted(maps.Keys(wanted)) { // parents come first
		layers, original, err := mergeFolder(dir, merged[filepath.Dir(dir)])
		if err != nil {
			return err
		}
		merged[dir] = layers
		if len(layers) == 0 {
			continue
		}
		originals[dir] = original
		if err := os.Mkdir(filepath.Join(top, dir), 0o700); err != nil {
			return err
		}
	}
	for dir, original := range originals {
		if err := CopyAttributes(original, filepath.Join(top, dir)); err != nil {
			return fmt.Errorf("copying the attributes of %s: %w", original, err)
		}
	}
	return nil
}

// mergeFolder returns which of its parent's layers make up dir, and the copy of it whose attributes count.
func mergeFolder(dir string, parents []layerTree) (layers []layerTree, original string, err error) {
	var hidden, described bool
	for _, tree := range parents {
		path := filepath.Join(tree.path, dir)
		info, err := os.Lstat(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, "", err
		}
		if !info.IsDir() {
			break
		}
		if !hidden {
			layers = append(layers, tree)
			hidden = isOpaque(path)
		}
		if !described {
			_, implied := slices.BinarySearch(tree.implied, dir)
			original, described = path, !implied
		}
	}
	return layers, original, nil
}
