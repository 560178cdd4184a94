/* Softmax from C: cc softmax.c $(pkg-config --cflags --libs ferrule) */
#include <ferrule/ferrule.h>
#include <stdio.h>

int main() {
  float scores[2][3] = {{1, 2, 3}, {0, 0, 0}};
  const int64_t shape[] = {2, 3};
  const ferrule_tensor x = {.data = scores, .dtype = FERRULE_F32, .rank = 2, .shape = shape};

  const ferrule_softmax_args args = {.struct_size = sizeof args, .x = &x, .out = &x, .dim = -1};
  if (ferrule_softmax(nullptr, &args) != FERRULE_OK) {
    puts(ferrule_last_error());
    return 1;
  }
  for (int row = 0; row < 2; ++row) {
    printf("%.4f %.4f %.4f\n", scores[row][0], scores[row][1], scores[row][2]);
  }
  return 0;
}
