//go:build linux

package namespace

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
)

// SetSysctls sets each in turn, inside the pod's own namespaces only.
func (s Set) SetSysctls(sysctls []v1.Sysctl) error {
	for _, asked := range sysctls {
		if err := s.setSysctl(sysctl.NormalizeName(asked.Name), asked.Value); err != nil {
			return fmt.Errorf("set sysctl %q to %q: %w", asked.Name, asked.Value, err)
		}
	}
	return nil
}

func (s Set) setSysctl(name, value string) error {
	// In the dotted form a slash stands for a dot, as in net.ipv4.conf.eth0/100.rp_filter.
	path := strings.NewReplacer(".", "/", "/", ".").Replace(name)
	if !fs.ValidPath(path) {
		return errors.New("the name is not valid")
	}
	var pin string
	switch kind, _, _ := sysctl.GetNamespace(name); kind {
	case sysctl.NetNamespace:
		pin = s.Network()
	case sysctl.IPCNamespace:
		pin = s.IPC()
	case sysctl.UTSNamespace:
		pin = s.UTS()
	}
	if !Pinned(pin) {
		return errors.New("it is not in a namespace of the pod's own")
	}
	return inside(pin, func() error {
		file, err := os.OpenFile("/proc/sys/"+path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		// The kernel ignores an empty write, but takes an empty line for a value.
		_, err = file.WriteString(value + "\n")
		return errors.Join(err, file.Close())
	})
}
