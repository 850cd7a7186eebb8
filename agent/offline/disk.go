package offline

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/inputs"
)

// fileName is the name of a file in the folder.
type fileName string

const (
	nodeFile    fileName = "node" + suffix
	clusterFile fileName = "cluster" + suffix

	podPrefix, servicesPrefix, suffix = "pod-", "services-", ".json"
)

// spare names the second copy of a file that every pod needs. Other files have none.
func (n fileName) spare() (fileName, bool) { return "spare-" + n, n == nodeFile || n == clusterFile }

func podFile(uid types.UID) fileName { return fileName(podPrefix + uid + suffix) }

func servicesFile(namespace string) fileName { return fileName(servicesPrefix + namespace + suffix) }

// sourceFile is named by a hash, as an object's own name may be too long for a file.
func sourceFile(s inputs.Source) fileName {
	sum := sha256.Sum256([]byte(s.Namespace + "/" + s.Name))
	return fileName(fmt.Sprintf("%s-%x%s", strings.ToLower(string(s.Kind)), sum[:16], suffix))
}

func (n fileName) podUID() (types.UID, bool) {
	uid, isPod := n.between(podPrefix)
	return types.UID(uid), isPod
}

func (n fileName) between(prefix string) (string, bool) {
	rest, hasPrefix := strings.CutPrefix(string(n), prefix)
	middle, hasSuffix := strings.CutSuffix(rest, suffix)
	return middle, hasPrefix && hasSuffix
}

// record is the content of a file, which sets the fields of its kind.
type record struct {
	Pod      *v1.Pod        `json:"pod,omitempty"`
	Node     *v1.Node       `json:"node,omitempty"`
	Cluster  *clusterRecord `json:"cluster,omitempty"`
	Services []*v1.Service  `json:"services,omitzero"`

	// Source names the object of the fields below. Absent says that it did not exist.
	Source    string         `json:"source,omitempty"`
	Absent    bool           `json:"absent,omitempty"`
	ConfigMap *v1.ConfigMap  `json:"configMap,omitempty"`
	Binding   *bindingRecord `json:"binding,omitempty"`
	// Sealed is a Secret's JSON, encrypted with Source as the associated data.
	Sealed []byte `json:"sealed,omitempty"`
	// secret is the Secret's JSON on its way to Sealed.
	secret []byte
}

// clusterRecord is inputs.ClusterServices.
type clusterRecord struct {
	API    *v1.Service `json:"api,omitempty"`
	Direct bool        `json:"direct,omitempty"`
	DNS    []string    `json:"dns,omitempty"`
}

// bindingRecord is inputs.Binding.
type bindingRecord struct {
	Claim  *v1.PersistentVolumeClaim `json:"claim"`
	Volume *v1.PersistentVolume      `json:"volume"`
}

var (
	errNotKept  = errors.New("it is not on disk")
	errNoKey    = errors.New("it is a Secret, and VKUBELET_OFFLINE_SECRETS is not true")
	errWrongKey = errors.New("it cannot be decrypted: the key " + config.OfflineKeyName + " has changed, or its file is damaged")
)

func newAEAD(key []byte) (cipher.AEAD, error) {
	if len(key) == 0 {
		return nil, errors.New("it is empty")
	}
	derived, err := hkdf.Key(sha256.New, key, nil, "vkubelet offline Secrets", 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(derived)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// disk reads and writes the folder's files. It implements inputs.LastKnown.
type disk struct {
	folder string
	// aead is nil if there is no key.
	aead cipher.AEAD
}

func (d disk) path(name fileName) string { return filepath.Join(d.folder, string(name)) }

func (d disk) list() ([]fileName, error) {
	entries, err := os.ReadDir(d.folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var names []fileName
	for _, entry := range entries {
		names = append(names, fileName(entry.Name()))
	}
	return names, nil
}

func (d disk) remove(name fileName) error { return os.RemoveAll(d.path(name)) }

// write replaces the file unless it holds r already. A power cut leaves either the old content or the new.
func (d disk) write(name fileName, r record) (changed bool, err error) {
	if r.secret != nil {
		// Each encryption differs, so the old one is used again if it holds the same.
		old, _ := d.read(name, func(record) bool { return true }) // What cannot be read is replaced.
		if plain, err := d.aead.Open(nil, nil, old.Sealed, []byte(r.Source)); err == nil && bytes.Equal(plain, r.secret) {
			r.Sealed = old.Sealed
		} else {
			r.Sealed = d.aead.Seal(nil, nil, r.secret, []byte(r.Source))
		}
	}
	data, err := json.Marshal(r)
	if err != nil {
		return false, err
	}
	changed, err = d.replace(name, data)
	if spare, has := name.spare(); has && err == nil {
		spareChanged, err := d.replace(spare, data)
		return changed || spareChanged, err
	}
	return changed, err
}

func (d disk) replace(name fileName, data []byte) (changed bool, err error) {
	if old, err := os.ReadFile(d.path(name)); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	if err := os.MkdirAll(d.folder, 0o700); err != nil {
		return false, err
	}
	return true, renameio.WriteFile(d.path(name), data, 0o600, renameio.WithTempDir(d.folder))
}

// read returns a zero record with each error. No error quotes the file's content.
func (d disk) read(name fileName, valid func(record) bool) (record, error) {
	r, err := d.readCopy(name, valid)
	if spare, has := name.spare(); has && err != nil {
		if r, err := d.readCopy(spare, valid); err == nil {
			return r, nil
		}
	}
	return r, err
}

func (d disk) readCopy(name fileName, valid func(record) bool) (record, error) {
	data, err := os.ReadFile(d.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return record{}, errNotKept
	}
	if err != nil {
		return record{}, err
	}
	var r record
	if json.Unmarshal(data, &r) != nil || !valid(r) {
		return record{}, d.damaged(name)
	}
	return r, nil
}

func (d disk) damaged(name fileName) error { return fmt.Errorf("its file %s is damaged", d.path(name)) }

func (d disk) pod(uid types.UID) (*v1.Pod, error) {
	r, err := d.read(podFile(uid), func(r record) bool { return r.Pod != nil && r.Pod.UID == uid && len(r.Pod.Spec.Containers) > 0 })
	return r.Pod, err
}

func (d disk) node() (*v1.Node, error) {
	r, err := d.read(nodeFile, func(r record) bool { return r.Node != nil && r.Node.Name != "" })
	return r.Node, err
}

func (d disk) services(namespace string) ([]*v1.Service, error) {
	r, err := d.read(servicesFile(namespace), func(r record) bool {
		for _, service := range r.Services {
			if service == nil {
				return false
			}
		}
		return r.Services != nil
	})
	return r.Services, err
}

// source reads the file of a ConfigMap, a Secret or a claim. It decrypts nothing.
func (d disk) source(s inputs.Source) (record, error) {
	return d.read(sourceFile(s), func(r record) bool {
		switch {
		case r.Source != s.String():
			return false
		case s.Kind == inputs.ClaimKind:
			return r.Binding != nil && r.Binding.Claim != nil && r.Binding.Volume != nil
		case s.Kind == inputs.SecretKind:
			return r.Absent != (r.Sealed != nil)
		}
		return r.Absent != (r.ConfigMap != nil)
	})
}

// ConfigMap implements inputs.LastKnown.
func (d disk) ConfigMap(s inputs.Source) (*v1.ConfigMap, error) {
	r, err := d.source(s)
	return r.ConfigMap, err
}

// Secret implements inputs.LastKnown.
func (d disk) Secret(s inputs.Source) (*v1.Secret, error) {
	if d.aead == nil {
		return nil, errNoKey
	}
	r, err := d.source(s)
	if err != nil || r.Absent {
		return nil, err
	}
	plain, err := d.aead.Open(nil, nil, r.Sealed, []byte(r.Source))
	if err != nil {
		return nil, errWrongKey
	}
	var secret v1.Secret
	if json.Unmarshal(plain, &secret) != nil {
		return nil, d.damaged(sourceFile(s))
	}
	return &secret, nil
}

// Binding implements inputs.LastKnown.
func (d disk) Binding(s inputs.Source) (inputs.Binding, error) {
	r, err := d.source(s)
	if err != nil {
		return inputs.Binding{}, err
	}
	return inputs.Binding(*r.Binding), nil
}

// ServicesIn implements inputs.LastKnown.
func (d disk) ServicesIn(namespace string) []*v1.Service {
	services, _ := d.services(namespace) // Only a static pod starts without them: see WhyHeld.
	return services
}

// ClusterServices implements inputs.LastKnown.
func (d disk) ClusterServices() (inputs.ClusterServices, error) {
	r, err := d.read(clusterFile, func(r record) bool { return r.Cluster != nil })
	if err != nil {
		return inputs.ClusterServices{}, err
	}
	return inputs.ClusterServices(*r.Cluster), nil
}
