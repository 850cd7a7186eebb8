package isolate

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == "litter" {
		os.Exit(Run(litter))
	}
	os.Exit(m.Run())
}

// litter leaves a process, a mount and a cgroup, says where it is, and waits for Ctrl-C.
func litter() int {
	interrupt := make(chan os.Signal, 1)
	signal.Notify(interrupt, os.Interrupt)
	links, _ := net.Interfaces()
	if os.Getppid() != 1 || links[0].Flags&net.FlagUp == 0 {
		return 1
	}
	group := cgroupRoot + "/pids/litter"
	if isV2(cgroupRoot) {
		group = cgroupRoot + "/litter"
	}
	sleeper := exec.Command("sleep", "1000")
	if os.Mkdir(group, 0o755) != nil || sleeper.Start() != nil || mount("tmpfs", os.TempDir(), 0, "") != nil ||
		os.WriteFile(group+"/cgroup.procs", fmt.Append(nil, sleeper.Process.Pid), 0) != nil {
		return 2
	}
	fmt.Println(os.TempDir())
	<-interrupt
	return 7
}

func TestNothingOutlivesTheCaller(t *testing.T) {
	if err := Possible(); err != nil {
		Skip(t, err.Error())
	}
	for signal, wantCode := range map[syscall.Signal]int{syscall.SIGINT: 7, syscall.SIGKILL: -1} {
		t.Run(signal.String(), func(t *testing.T) {
			cmd := exec.Command(os.Args[0], "litter")
			cmd.Stderr = os.Stderr
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			out, _ := cmd.StdoutPipe()
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			line, err := bufio.NewReader(out).ReadString('\n')
			if err != nil {
				t.Fatalf("the program did not come up: %v", cmd.Wait())
			}
			temp := strings.TrimSpace(line)
			groups, err := plannedGroups("isolate-" + filepath.Base(temp))
			if err != nil || len(groups.Groups) == 0 || !exists(groups.Groups[0].Dir) || !exists(temp) {
				t.Errorf("want %s and the cgroups %v to exist: %v", temp, groups, err)
			}
			if mounts, _ := os.ReadFile("/proc/self/mountinfo"); strings.Contains(string(mounts), temp) {
				t.Error("a mount reached the host")
			}

			_ = syscall.Kill(-cmd.Process.Pid, signal)
			_ = cmd.Wait()
			if code := cmd.ProcessState.ExitCode(); code != wantCode {
				t.Errorf("exit code %d, want %d", code, wantCode)
			}
			// The folder goes last.
			for deadline := time.Now().Add(30 * time.Second); exists(temp); time.Sleep(10 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("%s is left", temp)
				}
			}
			for _, g := range groups.Groups {
				if exists(g.Dir) {
					t.Errorf("%s is left", g.Dir)
				}
			}
		})
	}
}
