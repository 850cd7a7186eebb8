package batch

import (
	"fmt"
	"testing"
)

func TestConfigNamesTheSitesSockets(t *testing.T) {
	for output, want := range map[string]string{
		"AuthInfo     = (null)\nSlurmdSpoolDir  = /cm/spool\n":                             "&{1m30s [/cm/spool]}",
		"AuthInfo = ttl=60,socket=/opt/munge/socket\nSlurmdSpoolDir = /srv/slurm/d.%n/x\n": "&{1m30s [/srv/slurm /opt/munge/socket]}",
		"AuthInfo = /opt/socket\nSlurmdSpoolDir = /spool":                                  "&{1m30s [/spool /opt/socket]}",
		"a wrapper's notice\n": "<nil>",
	} {
		got, err := parseConfig("KillWait     = 90 sec\n" + output)
		if fmt.Sprint(got) != want || (got == nil) == (err == nil) {
			t.Errorf("%q: got %v and %v, want %s", output, got, err, want)
		}
	}
}
