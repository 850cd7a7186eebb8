package upgrade

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// cutPower also dates the node's records to an earlier boot, since the machine's boot ID is shared
// and cannot change. The release kept all of a host process's sandbox on disk, so nothing else shows that it is lost.
func (n node) cutPower() {
	n.T.Helper()
	this, earlier := n.Object().Status.NodeInfo.BootID, string(uuid.NewUUID())
	n.CutPower()
	redate := func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case strings.Contains(entry.Name(), this):
			return os.Rename(path, strings.ReplaceAll(path, this, earlier))
		case !entry.Type().IsRegular():
			return nil
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return os.WriteFile(path, bytes.ReplaceAll(content, []byte(this), []byte(earlier)), 0)
	}
	for _, folder := range []string{"pods", "keeper"} {
		expect.NoError(n.T, filepath.WalkDir(filepath.Join(n.StateDir(), folder), redate))
	}
}
