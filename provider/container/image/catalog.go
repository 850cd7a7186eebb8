//go:build linux

package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/records"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// catalog maps names to images, and holds which credentials have been shown to give access to each.
type catalog struct {
	// Names is keyed by repository:tag and by repository@digest.
	Names map[string]registry.Resolved
	// Grants is keyed by image ID and then repository.
	Grants map[string]map[string]registry.Grants
	// Layers lists by diff ID the repositories that have sent a layer, or all of them.
	// It is missing from the files of the first release.
	Layers map[string][]string
	// Imported holds the IDs of the images that came from an archive, and are never collected.
	Imported map[string]bool `json:",omitempty"`
}

func newCatalog() catalog {
	return catalog{Names: map[string]registry.Resolved{}, Grants: map[string]map[string]registry.Grants{}, Layers: map[string][]string{}, Imported: map[string]bool{}}
}

// clone shares the lists, which are never changed in place.
func (c catalog) clone() catalog {
	grants := maps.Clone(c.Grants)
	for id := range grants {
		grants[id] = maps.Clone(grants[id])
	}
	return catalog{Names: maps.Clone(c.Names), Grants: grants, Layers: maps.Clone(c.Layers), Imported: maps.Clone(c.Imported)}
}

// names returns each image's tags and digests, sorted, by its ID.
func (c catalog) names() (tags, digests map[string][]string) {
	tags, digests = map[string][]string{}, map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(c.Names)) {
		id := c.Names[name].Image
		if strings.Contains(name, "@") {
			digests[id] = append(digests[id], name)
		} else {
			tags[id] = append(tags[id], name)
		}
	}
	return tags, digests
}

// shares reports whether the repository's images may have a layer without downloading it.
func (c catalog) shares(diffID, repository string) bool {
	return slices.Contains(c.Layers[diffID], registry.Everyone) || slices.Contains(c.Layers[diffID], repository)
}

func (c catalog) share(diffID, repository string) {
	if !c.shares(diffID, repository) {
		senders := slices.Concat(c.Layers[diffID], []string{repository})
		c.Layers[diffID] = senders[max(0, len(senders)-registry.MaxGrants):]
	}
}

// inferLayers fills in Layers from the grants. A layer of any private image counts
// as private, since a public image that has it too may never have sent it.
func (c catalog) inferLayers(images map[string]*storedImage) {
	var public []string
	for id, img := range images {
		for repository := range c.Grants[id] {
			if c.Grants[id][repository].Allow() {
				public = append(public, img.Layers...)
				continue
			}
			for _, diffID := range img.Layers {
				c.share(diffID, repository)
			}
		}
	}
	for _, diffID := range public {
		if len(c.Layers[diffID]) == 0 {
			c.share(diffID, registry.Everyone)
		}
	}
}

// addPull notes a successful pull, and reports whether the catalog has changed.
func (c catalog) addPull(name registry.Name, to registry.Resolved, proofs []string) (changed bool) {
	for _, key := range []string{name.String(), name.At(to.Digest)} {
		changed = changed || c.Names[key] != to
		c.Names[key] = to
	}
	if c.Grants[to.Image] == nil {
		c.Grants[to.Image] = map[string]registry.Grants{}
	}
	grants, granted := c.Grants[to.Image][name.Repository()].With(proofs)
	c.Grants[to.Image][name.Repository()] = grants
	return changed || granted
}

// keepOnly forgets the images that are gone.
func (c catalog) keepOnly(images map[string]*storedImage) {
	maps.DeleteFunc(c.Names, func(_ string, to registry.Resolved) bool { return images[to.Image] == nil })
	maps.DeleteFunc(c.Grants, func(id string, _ map[string]registry.Grants) bool { return images[id] == nil })
	maps.DeleteFunc(c.Imported, func(id string, _ bool) bool { return images[id] == nil })
}

// loadCatalog goes back to the last import after damage, or else starts empty.
// What was pulled since then needs its registry again.
func (s *Store) loadCatalog() error {
	saved, damaged := s.readCatalog(namesFile)
	if saved.Names == nil {
		saved, _ = s.readCatalog(spareNamesFile)
	}
	maps.Copy(s.catalog.Names, saved.Names)
	maps.Copy(s.catalog.Grants, saved.Grants)
	maps.Copy(s.catalog.Layers, saved.Layers)
	maps.Copy(s.catalog.Imported, saved.Imported)
	if !damaged {
		s.removeNameless(slices.Collect(maps.Keys(s.images)))
	}
	if saved.Layers == nil {
		s.catalog.inferLayers(s.images)
	}
	s.catalog.keepOnly(s.images)
	maps.DeleteFunc(s.catalog.Layers, func(diffID string, _ []string) bool { return s.layers[diffID] == nil })
	return nil
}

// readCatalog returns an empty catalog if the file is missing or damaged.
func (s *Store) readCatalog(name string) (saved catalog, damaged bool) {
	data, err := os.ReadFile(s.path(name))
	if err == nil {
		err = json.Unmarshal(data, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.setAside(s.path(name), err)
		return catalog{}, true
	}
	return saved, false
}

// saveCatalog only warns of a failure, which costs no more than a look-up after a restart.
func (s *Store) saveCatalog() {
	s.saving.Lock()
	defer s.saving.Unlock()
	s.mu.Lock()
	data, err := json.Marshal(s.catalog)
	s.mu.Unlock()
	if err == nil {
		err = s.writeCatalog(namesFile, data)
	}
	if err != nil {
		s.log.Warn("cannot save the images' names", "error", err)
	}
}

func (s *Store) writeCatalog(name string, data []byte) error {
	return renameio.WriteFile(s.path(name), data, 0o600, renameio.WithTempDir(s.path(tmpDir)))
}

// commitCatalog makes a change that no registry could repeat. It takes effect only once
// it is on the disk. change is called twice, with mu held.
func (s *Store) commitCatalog(change func(catalog)) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	s.mu.Lock()
	draft := s.catalog.clone()
	change(draft)
	s.mu.Unlock()
	data, err := json.Marshal(draft)
	if err == nil {
		err = s.writeCatalog(namesFile, data)
	}
	if err != nil {
		return fmt.Errorf("saving the images' names: %w", markNoSpace(err))
	}
	err = s.writeCatalog(spareNamesFile, data)
	// A power cut may follow at once, and must not undo the renames.
	for _, folder := range []string{layersDir, imagesDir, "."} {
		err = errors.Join(err, records.SyncFolder(s.path(folder)))
	}
	if err != nil {
		s.log.Warn("cannot make the images' names safe from a power cut or damage", "error", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	change(s.catalog)
	return nil
}

// List returns the images in no order, each with its digests before its tags.
func (s *Store) List() []v1.ContainerImage {
	s.mu.Lock()
	defer s.mu.Unlock()
	tags, digests := s.catalog.names()
	var list []v1.ContainerImage
	for id, img := range s.images {
		if names := slices.Concat(digests[id], tags[id]); len(names) > 0 {
			list = append(list, v1.ContainerImage{Names: names, SizeBytes: img.Size})
		}
	}
	return list
}
