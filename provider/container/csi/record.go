//go:build linux

package csi

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// These are the kubelet's names.
const (
	stagingFolder = "plugins/kubernetes.io/csi"
	stagingName   = "globalmount"
	targetFolder  = "volumes/kubernetes.io~csi"
	targetName    = "mount"
	dataName      = "vol_data.json"
)

// record says that a driver may have mounted a volume at a path. Drivers and backup tools
// read it as the kubelet's vol_data.json, so it has those keys, and only strings as values.
type record struct {
	Driver string `json:"driverName"`
	Handle string `json:"volumeHandle"`
	Node   string `json:"nodeName"`
	// Path is not in a file that a kubelet wrote.
	Path   string `json:"mountPath"`
	Attach bool   `json:"attachRequired,string"`

	// The rest is empty in the record of a staging path.
	Pod       types.UID                     `json:"podUID,omitempty"`
	Name      string                        `json:"specVolID,omitempty"`
	Mode      storagev1.VolumeLifecycleMode `json:"volumeLifecycleMode,omitempty"`
	Republish bool                          `json:"requiresRepublish,string,omitempty"`
	// These name the volume in stats.
	PodVolume string `json:"podVolume,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Claim     string `json:"claim,omitempty"`
}

func (r record) volume() provider.CSIVolume {
	return provider.CSIVolume{Driver: r.Driver, Handle: r.Handle}
}

func (r record) dataFile() string { return filepath.Join(filepath.Dir(r.Path), dataName) }

func (r record) isValid() bool { return r.Driver != "" && r.Handle != "" && filepath.IsAbs(r.Path) }

// recordName is that of a record's file in the state directory. It gives away the pod, should the content be lost.
type recordName string

func (r record) name() recordName {
	return recordName(fmt.Sprintf("%x_%s", sha256.Sum256([]byte(r.Path)), r.Pod))
}

func (n recordName) pod() types.UID {
	_, uid, _ := strings.Cut(string(n), "_")
	return types.UID(uid)
}

func (s *store) stagingPath(v source) string {
	return s.dir.Path(stagingFolder, v.Driver, fmt.Sprintf("%x", sha256.Sum256([]byte(v.Handle))), stagingName)
}

func (s *store) targetPath(v source) string {
	return s.dir.Path("pods", string(v.pod.UID), targetFolder, v.name, targetName)
}

// IsTarget reports whether a path is one that Mount may have returned for the pod.
func IsTarget(path string, uid types.UID) bool {
	return filepath.Base(path) == targetName && strings.HasSuffix(filepath.Dir(filepath.Dir(path)), filepath.Join("/pods", string(uid), targetFolder))
}
