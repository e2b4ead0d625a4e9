; Runs a command list without Python: its loops, branches and launches, on a pool of host threads.
; A name such as $STOP stands for the number that abi.py gives it.

%Pool = type {
  i64,          ; 0 the clusters not yet taken: the first in the low half, the end in the high half
  [15 x i64],
  i64,          ; 2 the clusters finished
  [15 x i64],
  ptr, ptr, ptr,; 4 the launch: its function, run and operands
  i64,          ; 7 whether a run is using the pool
  i64,          ; 8 the workers asleep
  i64,          ; 9 the threads that this launch may use
  [16 x i64],   ; 10 a pthread mutex
  [16 x i64]    ; 11 a pthread condition
}
@pool = internal global %Pool zeroinitializer, align 128

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare i32 @gettimeofday(ptr, ptr)
declare i32 @sched_yield()
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i64 @pthread_self()
declare i32 @pthread_create(ptr, ptr, ptr, i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

define internal i64 @microseconds() nounwind {
  %time = alloca {i64, i64}
  call i32 @gettimeofday(ptr %time, ptr null)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction.32 = load i32, ptr %fraction.at
  %fraction = zext i32 %fraction.32 to i64
  %whole = mul i64 %seconds, 1000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Gives the run's stop word. On the calling thread, it first lets Python handle signals every 50 ms;
; an exception from a handler stays set, and is raised when `drive` returns.
define i64 @poll_run(ptr %run) nounwind {
  %stop.at = getelementptr i64, ptr %run, i64 $STOP
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %running = icmp eq i64 %stop, 0
  %caller.at = getelementptr i64, ptr %run, i64 $CALLER
  %caller = load i64, ptr %caller.at
  %self = call i64 @pthread_self()
  %is.caller = icmp eq i64 %caller, %self
  %may.check = and i1 %running, %is.caller
  br i1 %may.check, label %clock, label %done
clock:
  %polled.at = getelementptr i64, ptr %run, i64 $POLLED_AT
  %then = load i64, ptr %polled.at
  %now = call i64 @microseconds()
  %elapsed = sub i64 %now, %then
  %due = icmp ugt i64 %elapsed, 50000
  br i1 %due, label %check, label %done
check:
  store i64 %now, ptr %polled.at
  %python.at = getelementptr i64, ptr %run, i64 $PYTHON_STATE
  %python = load ptr, ptr %python.at
  call void @PyEval_RestoreThread(ptr %python)
  %status = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %interrupt, label %done
interrupt:
  store atomic i64 $INTERRUPT, ptr %stop.at seq_cst, align 8
  ret i64 $INTERRUPT
done:
  ret i64 %stop
}

define internal void @run_cluster(ptr %function, ptr %run, ptr %operands, i64 %cluster, i64 %thread) nounwind {
  %stop.at = getelementptr i64, ptr %run, i64 $STOP
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %running = icmp eq i64 %stop, 0
  br i1 %running, label %call, label %done
call:
  %all.at = getelementptr i64, ptr %run, i64 $SCRATCH
  %all = load ptr, ptr %all.at
  %each.at = getelementptr i64, ptr %run, i64 $SCRATCH_BYTES
  %each = load i64, ptr %each.at
  %offset = mul i64 %each, %thread
  %scratch = getelementptr i8, ptr %all, i64 %offset
  call void %function(ptr %run, ptr %operands, i64 %cluster, ptr %scratch)
  br label %done
done:
  ret void
}

; Takes one cluster of the current launch and runs it; false if there is none for this thread. The
; caller takes from the front and workers from the back, so each tends to meet its own data again.
define internal i1 @help(i64 %thread) nounwind {
  %is.caller = icmp eq i64 %thread, 0
  %threads.at = getelementptr %Pool, ptr @pool, i64 0, i32 9
  br label %look
look:
  %range = load atomic i64, ptr @pool seq_cst, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ult i64 %first, %end
  %threads = load atomic i64, ptr %threads.at seq_cst, align 8
  %invited = icmp ult i64 %thread, %threads
  %open = and i1 %any, %invited
  br i1 %open, label %claim, label %none
claim:
  %change = select i1 %is.caller, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %outcome = cmpxchg ptr @pool, i64 %range, i64 %rest seq_cst seq_cst
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %work, label %look
work:
  %last = sub i64 %end, 1
  %cluster = select i1 %is.caller, i64 %first, i64 %last
  %function = load ptr, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 4)
  %run = load ptr, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 5)
  %operands = load ptr, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 6)
  call void @run_cluster(ptr %function, ptr %run, ptr %operands, i64 %cluster, i64 %thread)
  atomicrmw add ptr getelementptr (%Pool, ptr @pool, i64 0, i32 2), i64 1 seq_cst
  ret i1 true
none:
  ret i1 false
}

; Looks for work until there has been none for 300 us, then sleeps until the next launch.
define internal ptr @worker(i64 %thread) nounwind {
  %mutex = getelementptr %Pool, ptr @pool, i64 0, i32 10
  %sleepers = getelementptr %Pool, ptr @pool, i64 0, i32 8
  $SET_IEEE_MODE
  br label %fresh
fresh:
  %since = call i64 @microseconds()
  br label %spin
spin:
  %helped = call i1 @help(i64 %thread)
  br i1 %helped, label %fresh, label %idle
idle:
  %now = call i64 @microseconds()
  %waited = sub i64 %now, %since
  %eager = icmp ult i64 %waited, 20
  br i1 %eager, label %spin, label %yield
yield:
  call i32 @sched_yield()
  %patient = icmp ult i64 %waited, 300
  br i1 %patient, label %spin, label %sleep
sleep:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %range = load atomic i64, ptr @pool seq_cst, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ult i64 %first, %end
  %threads = load atomic i64, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 9) seq_cst, align 8
  %invited = icmp ult i64 %thread, %threads
  %open = and i1 %any, %invited
  br i1 %open, label %wake, label %wait
wait:
  call i32 @pthread_cond_wait(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 11), ptr %mutex)
  br label %wake
wake:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %fresh
}

; Also for the child of a fork, which has the pool's memory but none of its threads.
define void @reset_pool() nounwind {
  store %Pool zeroinitializer, ptr @pool
  call i32 @pthread_mutex_init(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 10), ptr null)
  call i32 @pthread_cond_init(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 11), ptr null)
  ret void
}

; If no thread can be made, the others do its share.
define void @add_worker(i64 %thread) nounwind {
  %handle = alloca i64
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, i64 %thread)
  ret void
}

; Runs a launch on the pool, or on this thread alone if it is small or another run has the pool.
define internal void @launch(ptr %run, ptr %function, ptr %operands, i64 %clusters, i64 %large) nounwind {
entry:
  %busy = getelementptr %Pool, ptr @pool, i64 0, i32 7
  %finished = getelementptr %Pool, ptr @pool, i64 0, i32 2
  %threads.at = getelementptr i64, ptr %run, i64 $THREADS
  %threads = load i64, ptr %threads.at
  %usable = mul i64 %threads, %large
  %shared = icmp ugt i64 %usable, 1
  br i1 %shared, label %reserve, label %alone
reserve:
  %outcome = cmpxchg ptr %busy, i64 0, i64 1 seq_cst seq_cst
  %reserved = extractvalue {i64, i1} %outcome, 1
  br i1 %reserved, label %publish, label %alone
alone:
  %cluster = phi i64 [0, %entry], [0, %reserve], [%next, %alone]
  call void @run_cluster(ptr %function, ptr %run, ptr %operands, i64 %cluster, i64 0)
  %next = add i64 %cluster, 1
  %more = icmp ult i64 %next, %clusters
  br i1 %more, label %alone, label %done
publish:
  store ptr %function, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 4)
  store ptr %run, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 5)
  store ptr %operands, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 6)
  store atomic i64 %threads, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 9) monotonic, align 8
  store atomic i64 0, ptr %finished monotonic, align 8
  %range = shl i64 %clusters, 32
  store atomic i64 %range, ptr @pool seq_cst, align 8
  %sleepers = load atomic i64, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 8) seq_cst, align 8
  %all.awake = icmp eq i64 %sleepers, 0
  br i1 %all.awake, label %work, label %rouse
rouse:
  call i32 @pthread_mutex_lock(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 10))
  call i32 @pthread_mutex_unlock(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 10))
  call i32 @pthread_cond_broadcast(ptr getelementptr (%Pool, ptr @pool, i64 0, i32 11))
  br label %work
work:
  call i64 @poll_run(ptr %run)
  %helped = call i1 @help(i64 0)
  br i1 %helped, label %work, label %join
join:
  %spins = phi i64 [0, %work], [%spun, %linger], [%spun, %yield]
  %count = load atomic i64, ptr %finished acquire, align 8
  %complete = icmp eq i64 %count, %clusters
  br i1 %complete, label %release, label %linger
linger:
  call i64 @poll_run(ptr %run)
  %spun = add i64 %spins, 1
  %eager = icmp ult i64 %spins, 512
  br i1 %eager, label %join, label %yield
yield:
  call i32 @sched_yield()
  br label %join
release:
  store atomic i64 0, ptr %busy release, align 8
  br label %done
done:
  ret void
}

; Runs up to `budget` records from `start`, and gives the record that it stopped at: a pause, the
; launch that faulted, or the next to run. It is entered holding the GIL, and lets go of it meanwhile.
define i64 @drive(ptr %run, ptr %plan, i64 %start, i64 %budget) nounwind {
entry:
  %environment = alloca [16 x i64]
  %python = call ptr @PyEval_SaveThread()
  %python.at = getelementptr i64, ptr %run, i64 $PYTHON_STATE
  store ptr %python, ptr %python.at
  %self = call i64 @pthread_self()
  %caller.at = getelementptr i64, ptr %run, i64 $CALLER
  store i64 %self, ptr %caller.at
  %now = call i64 @microseconds()
  %polled.at = getelementptr i64, ptr %run, i64 $POLLED_AT
  store i64 %now, ptr %polled.at
  %poll.at = getelementptr i64, ptr %run, i64 $POLL
  store ptr @poll_run, ptr %poll.at
  %visits.at = getelementptr i64, ptr %run, i64 $VISITS
  %visits = load ptr, ptr %visits.at
  %stop.at = getelementptr i64, ptr %run, i64 $STOP
  %scratch.at = getelementptr i64, ptr %run, i64 $SCRATCH
  %scratch = load ptr, ptr %scratch.at
  call i32 @fegetenv(ptr %environment)
  $SET_IEEE_MODE
  br label %fetch
fetch:
  %at = phi i64 [%start, %entry], [%next, %advance]
  %left = phi i64 [%budget, %entry], [%fewer, %advance]
  %spent = icmp eq i64 %left, 0
  br i1 %spent, label %leave, label %decode
decode:
  %record = getelementptr [$RECORD_WORDS x i64], ptr %plan, i64 %at
  %words = load [$RECORD_WORDS x i64], ptr %record
  %opcode = extractvalue [$RECORD_WORDS x i64] %words, 0
  %a = extractvalue [$RECORD_WORDS x i64] %words, 1
  %b = extractvalue [$RECORD_WORDS x i64] %words, 2
  %c = extractvalue [$RECORD_WORDS x i64] %words, 3
  %d = extractvalue [$RECORD_WORDS x i64] %words, 4
  %following = add i64 %at, 1
  %visit.at = getelementptr [2 x i64], ptr %visits, i64 %at
  %visit = load i64, ptr %visit.at
  %visited = add i64 %visit, 1
  store i64 %visited, ptr %visit.at
  %is.launch = icmp eq i64 %opcode, $LAUNCH
  br i1 %is.launch, label %kernel, label %control
control:
  switch i64 %opcode, label %leave [
    i64 $JUMP, label %jump
    i64 $REPEAT, label %repeat
    i64 $SWITCH, label %choose
  ]
kernel:
  %function.at = inttoptr i64 %a to ptr
  %function = load atomic ptr, ptr %function.at acquire, align 8
  %operands = inttoptr i64 %b to ptr
  %is.small = icmp eq i64 %c, 1 ; a loop of such launches is mostly the cost of starting them
  br i1 %is.small, label %direct, label %dealt
direct:
  call void %function(ptr %run, ptr %operands, i64 0, ptr %scratch)
  br label %launched
dealt:
  call void @launch(ptr %run, ptr %function, ptr %operands, i64 %c, i64 %d)
  br label %launched
launched:
  %stop = load atomic i64, ptr %stop.at seq_cst, align 8
  %sound = icmp eq i64 %stop, 0
  br i1 %sound, label %advance, label %leave
jump:
  %phase = and i64 %visited, 7 ; reading the clock costs more than a small launch does
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %poll, label %advance
poll:
  %polled = call i64 @poll_run(ptr %run)
  %running = icmp eq i64 %polled, 0
  br i1 %running, label %advance, label %leave
repeat:
  %trip.at = getelementptr i64, ptr %visit.at, i64 1
  %trip = load i64, ptr %trip.at
  %again = icmp slt i64 %trip, %a
  %tripped = add i64 %trip, 1
  %counted = select i1 %again, i64 %tripped, i64 0
  store i64 %counted, ptr %trip.at
  %repeat.next = select i1 %again, i64 %following, i64 %b
  br label %advance
choose:
  %bases = load ptr, ptr %run
  %base.at = getelementptr ptr, ptr %bases, i64 %a
  %base = load ptr, ptr %base.at
  %value.at = getelementptr i8, ptr %base, i64 %b
  %is.byte = icmp ne i64 %d, 0
  br i1 %is.byte, label %byte, label %word
byte:
  %flag = load i8, ptr %value.at
  %flag.32 = zext i8 %flag to i32
  br label %skip
word:
  %index.32 = load i32, ptr %value.at
  br label %skip
skip:
  %value = phi i32 [%flag.32, %byte], [%index.32, %word]
  %index = zext i32 %value to i64
  %last = sub i64 %c, 1
  %arm = call i64 @llvm.umin(i64 %index, i64 %last)
  %choose.next = add i64 %following, %arm
  br label %advance
advance:
  %next = phi i64 [%following, %launched], [%a, %jump], [%a, %poll], [%repeat.next, %repeat], [%choose.next, %skip]
  %fewer = sub i64 %left, 1
  br label %fetch
leave:
  call i32 @fesetenv(ptr %environment)
  call void @PyEval_RestoreThread(ptr %python)
  ret i64 %at
}
