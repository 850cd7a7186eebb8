//go:build linux

package image

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	idPrefix = "sha256:"
	// minIDDigits keeps a mistyped name, such as db, from passing for the start of an ID.
	minIDDigits = 4
)

// User is a pod that has not finished.
type User struct {
	// Pod is its namespace/name.
	Pod string
	// Images has the names in its spec, and the Rootfs.ImageID of its runs, since a tag may have moved.
	Images []string
}

// usage holds the pods that use each name, and each image ID.
type usage map[string][]string

func (u usage) pods(keys ...string) []string {
	pods := sets.New[string]()
	for _, key := range keys {
		pods.Insert(u[key]...)
	}
	return sets.List(pods)
}

// check returns an error that names the pods which use any of the keys.
func (u usage) check(what string, keys ...string) error {
	if pods := u.pods(keys...); len(pods) > 0 {
		return fmt.Errorf("cannot remove %q: %w by pod %s", what, provider.ErrImageInUse, strings.Join(pods, ", pod "))
	}
	return nil
}

// usage is called with mu held.
func (s *Store) usage(users []User) usage {
	used := usage{}
	for _, user := range users {
		for _, text := range user.Images {
			if name, err := registry.ParseName(text); err == nil {
				id := s.catalog.Names[name.String()].Image
				used[id] = append(used[id], user.Pod)
				used[name.String()] = append(used[name.String()], user.Pod)
			}
		}
	}
	return used
}

// Images describes the images for the operator, sorted by their first names.
func (s *Store) Images(users []User) []provider.Image {
	s.mu.Lock()
	defer s.mu.Unlock()
	tags, digests := s.catalog.names()
	used := s.usage(users)
	// No list is nil, so that none is null in JSON.
	images := []provider.Image{}
	for id, img := range s.images {
		images = append(images, provider.Image{
			ID: idPrefix + id, RepoTags: append([]string{}, tags[id]...), RepoDigests: append([]string{}, digests[id]...),
			SizeBytes: img.Size, Imported: s.catalog.Imported[id], Pods: used.pods(id),
		})
	}
	firstName := func(img provider.Image) string {
		return slices.Concat(img.RepoTags, img.RepoDigests, []string{img.ID})[0]
	}
	slices.SortFunc(images, func(a, b provider.Image) int { return cmp.Compare(firstName(a), firstName(b)) })
	return images
}

// Remove is as provider.ImageStore describes.
func (s *Store) Remove(nameOrID string, users []User) (provider.RemovedImage, error) {
	var removed provider.RemovedImage
	freed, discarded, err := s.removeDiscarded(func() ([]string, int64, error) {
		img, name, err := s.find(nameOrID)
		if err != nil {
			return nil, 0, err
		}
		tags, digests := s.catalog.names()
		if name.Tag != "" && len(tags[img.id]) > 1 {
			removed.Names = namesOfTag(name, tags[img.id], digests[img.id])
			return nil, 0, s.usage(users).check(nameOrID, removed.Names...)
		}
		if err := s.usage(users).check(nameOrID, img.id); err != nil {
			return nil, 0, err
		}
		if img.pins > 0 {
			return nil, 0, fmt.Errorf("cannot remove %q: %w by an import, or by a container that is starting or has just ended; try again", nameOrID, provider.ErrImageInUse)
		}
		removed.ID = idPrefix + img.id
		removed.Names = slices.Concat(tags[img.id], digests[img.id])
		return s.discardImage(img)
	})
	removed.FreedBytes = freed
	if discarded {
		s.catalogChanged()
	} else if err == nil {
		err = s.untag(removed.Names)
	}
	if err != nil {
		return provider.RemovedImage{}, err
	}
	return removed, nil
}

// namesOfTag returns the tag, and its repository's digests if it is the image's last tag there.
func namesOfTag(name registry.Name, tags, digests []string) []string {
	names := []string{name.String()}
	if slices.ContainsFunc(tags, func(tag string) bool { return tag != name.String() && strings.HasPrefix(tag, name.Repository()+":") }) {
		return names
	}
	return append(names, slices.DeleteFunc(digests, func(digest string) bool { return !strings.HasPrefix(digest, name.At("")) })...)
}

func (s *Store) untag(names []string) error {
	defer s.reportChange()
	return s.commitCatalog(func(c catalog) {
		for _, name := range names {
			delete(c.Names, name)
		}
	})
}

// find prefers a name to an ID, and returns it if it is one. The caller holds mu.
func (s *Store) find(nameOrID string) (*storedImage, registry.Name, error) {
	name, err := registry.ParseName(nameOrID)
	if img := s.images[s.catalog.Names[name.String()].Image]; err == nil && img != nil {
		return img, name, nil
	}
	digits := strings.TrimPrefix(nameOrID, idPrefix)
	ids := slices.DeleteFunc(slices.Sorted(maps.Keys(s.images)), func(id string) bool {
		return len(digits) < minIDDigits || !strings.HasPrefix(id, digits)
	})
	switch len(ids) {
	case 0:
		return nil, registry.Name{}, fmt.Errorf("%w: %q", provider.ErrImageNotFound, nameOrID)
	case 1:
		return s.images[ids[0]], registry.Name{}, nil
	default:
		return nil, registry.Name{}, fmt.Errorf("%q starts the IDs of %d images: give more of it", nameOrID, len(ids))
	}
}

// removeNameless removes those of the images that an interrupted pull or import put in place but never named.
func (s *Store) removeNameless(ids []string) {
	for _, id := range ids {
		_, _, err := s.removeDiscarded(func() ([]string, int64, error) {
			img := s.images[id]
			// An orphan may be mounted from any image.
			if img == nil || img.pins > 0 || s.orphans > 0 || s.catalog.Imported[id] || s.catalog.Grants[id] != nil {
				return nil, 0, nil
			}
			return s.discardImage(img)
		})
		s.warnOfLeftover(err)
	}
}
