// Counting presses of Ctrl-C. Python acts on one only between bytecodes,
// which a rank that waits in compiled code never reaches.
#pragma once

namespace mpiad {

// Counts SIGINT from now on, and passes it on to the handler that is installed. Call it once.
void CountInterrupts();
int Interrupts();

}  // namespace mpiad
