package static

import (
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/records"
)

// record is the last good version of a manifest. It may hold passwords, so only the
// agent's user can read it, and it is removed with its pod.
type record struct {
	Path     string          `json:"path"`
	Seen     time.Time       `json:"seen"`
	Manifest json.RawMessage `json:"manifest"`
}

// store keeps the manifests in force, so that a bad edit costs no pod when the agent restarts.
type store struct {
	folder records.Folder[record]
	log    *slog.Logger
	// paths has the manifest's path for each record on disk.
	paths map[types.UID]string
}

func newStore(stateDir string, log *slog.Logger) *store {
	return &store{folder: records.Folder[record](filepath.Join(stateDir, "static")), log: log, paths: map[types.UID]string{}}
}

func (s *store) load(nodeName string) []*manifest {
	paths, err := s.folder.Open()
	if err != nil {
		s.log.Warn("cannot read the last good versions of the static pods' manifests", "path", string(s.folder), "error", err)
	}
	var manifests []*manifest
	for _, path := range paths {
		m, err := s.read(path, nodeName)
		if err != nil {
			s.log.Warn("removing a damaged copy of a static pod's manifest", "path", path, "error", errors.Join(err, os.Remove(path)))
			continue
		}
		s.paths[m.pod.UID] = m.path
		manifests = append(manifests, m)
	}
	return manifests
}

func (s *store) read(path, nodeName string) (*manifest, error) {
	saved, err := s.folder.Read(path)
	if err != nil {
		return nil, err
	}
	m, err := parse(saved.Manifest, nodeName)
	if err != nil {
		return nil, err
	}
	if s.folder.Path(m.pod.UID) != path {
		return nil, errors.New("its content does not match its name")
	}
	m.path = saved.Path
	m.setSeen(saved.Seen)
	return m, nil
}

// save makes the records match the manifests. It removes first, so that a crash never leaves two versions of one.
func (s *store) save(manifests []*manifest) error {
	for uid := range s.paths {
		if slices.ContainsFunc(manifests, func(m *manifest) bool { return m.pod.UID == uid }) {
			continue
		}
		if err := s.folder.Remove(uid); err != nil {
			return err
		}
		delete(s.paths, uid)
	}
	for _, m := range manifests {
		if s.paths[m.pod.UID] == m.path {
			continue
		}
		// The folder is missing if it could not be made at first, as on a full disk.
		if err := os.MkdirAll(string(s.folder), 0o700); err != nil {
			return err
		}
		if err := s.folder.Save(m.pod.UID, record{Path: m.path, Seen: m.seen, Manifest: m.json}); err != nil {
			return err
		}
		s.paths[m.pod.UID] = m.path
	}
	return nil
}
