package supervisor

import (
	"fmt"
	"path"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// absentToken is a token file that a pod's volume lacks until the API server answers.
type absentToken struct {
	Volume string `json:"volume"`
	Path   string `json:"path"`
}

// checkSubPaths refuses a subPath that would hold an absent token. It would be mounted as an
// empty folder, and the token would never reach the container.
func checkSubPaths(mounts []v1.VolumeMount, absent []absentToken) error {
	for _, token := range absent {
		for _, mount := range mounts {
			inside := path.Join("/", strings.TrimPrefix(path.Clean(mount.SubPath), volume.DataLink))
			if mount.Name == token.Volume && mount.SubPath != "" && volume.Within(path.Join("/", token.Path), inside) {
				return ConfigError(fmt.Errorf("%s: the subPath mounted at %s needs a service-account token", waitingForInputs, mount.MountPath))
			}
		}
	}
	return nil
}
