//go:build linux

package image

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"
)

const (
	// everyone is the grant on an image that was pulled without a pod's secret.
	everyone = "*"
	// maxGrants bounds what rotating secrets add; a forgotten one is checked with the registry again.
	maxGrants = 200
)

// catalog says what names mean, and who has proved the right to use them.
type catalog struct {
	// Names is keyed by repository:tag and by repository@digest.
	Names map[string]target
	// Grants is keyed by image ID and then repository.
	Grants map[string]map[string][]string
}

type target struct {
	Image string
	// Digest is that of the manifest or index which the name led to.
	Digest string
}

func newCatalog() catalog {
	return catalog{Names: map[string]target{}, Grants: map[string]map[string][]string{}}
}

func (c catalog) allows(image, repository string, proofs []string) bool {
	return slices.ContainsFunc(c.Grants[image][repository], func(grant string) bool {
		return grant == everyone || slices.Contains(proofs, grant)
	})
}

// record notes a successful pull, and reports whether that was news.
func (c catalog) record(name imageName, to target, proofs []string) (changed bool) {
	for _, key := range []string{name.String(), name.at(to.Digest)} {
		changed = changed || c.Names[key] != to
		c.Names[key] = to
	}
	if c.Grants[to.Image] == nil {
		c.Grants[to.Image] = map[string][]string{}
	}
	for _, proof := range proofs {
		if !c.allows(to.Image, name.repository(), []string{proof}) {
			grants := slices.Concat(c.Grants[to.Image][name.repository()], []string{proof})
			c.Grants[to.Image][name.repository()] = grants[max(0, len(grants)-maxGrants):]
			changed = true
		}
	}
	return changed
}

// keepOnly forgets the images that are gone.
func (c catalog) keepOnly(images map[string]*storedImage) {
	maps.DeleteFunc(c.Names, func(_ string, to target) bool { return images[to.Image] == nil })
	maps.DeleteFunc(c.Grants, func(id string, _ map[string][]string) bool { return images[id] == nil })
}

func (s *Store) loadCatalog() error {
	data, err := os.ReadFile(s.path(namesFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var saved catalog
	if err := json.Unmarshal(data, &saved); err != nil {
		s.log.Warn("The images' names are damaged; each will be looked up in its registry again", "path", s.path(namesFile), "err", err)
		saved = catalog{}
	}
	maps.Copy(s.catalog.Names, saved.Names)
	maps.Copy(s.catalog.Grants, saved.Grants)
	s.catalog.keepOnly(s.images)
	return nil
}

// saveCatalog only warns of a failure, which costs no more than a look-up after a restart.
func (s *Store) saveCatalog() {
	s.saving.Lock()
	defer s.saving.Unlock()
	s.mu.Lock()
	data, err := json.Marshal(s.catalog)
	s.mu.Unlock()
	if err == nil {
		err = renameio.WriteFile(s.path(namesFile), data, 0o600, renameio.WithTempDir(s.path(tmpDir)))
	}
	if err != nil {
		s.log.Warn("Cannot save the images' names", "err", err)
	}
}

// List returns the images in no order, each with its digests before its tags.
func (s *Store) List() []v1.ContainerImage {
	s.mu.Lock()
	defer s.mu.Unlock()
	digests, tags := map[string][]string{}, map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(s.catalog.Names)) {
		id := s.catalog.Names[name].Image
		if strings.Contains(name, "@") {
			digests[id] = append(digests[id], name)
		} else {
			tags[id] = append(tags[id], name)
		}
	}
	var list []v1.ContainerImage
	for id, img := range s.images {
		if names := slices.Concat(digests[id], tags[id]); len(names) > 0 {
			list = append(list, v1.ContainerImage{Names: names, SizeBytes: img.Size})
		}
	}
	return list
}
